from chosen import Pool

by_metaclass = []


class Recorded(type):
    def __init__(cls, name, bases, body, **options):
        super().__init__(name, bases, body)
        by_metaclass.append(body["label"])


class Plugin(metaclass=Recorded):
    label = "base"
    known = {}  # noqa: RUF012

    def __init_subclass__(cls, key):
        Plugin.known[key] = cls.label


class First(Plugin, key=1):
    label = "first"


class Second(Plugin, key=2):
    label = "second"


def work(plugin):
    return plugin.label, Plugin.known, by_metaclass, sorted(kind.label for kind in Plugin.__subclasses__())


with Pool(1) as pool:
    print(list(pool.map(work, [First(), First()])))
