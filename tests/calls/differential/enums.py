import enum

from chosen import call


class Planet(enum.Enum):
    EARTH = (5.97, 6.37)
    TERRA = (5.97, 6.37)  # noqa: PIE796
    MARS = (0.64, 3.39)

    def __init__(self, mass, radius):
        self.mass, self.radius = mass, radius


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()
    BOTH = READ | WRITE


class Level(enum.IntEnum):
    LOW = 1

    @classmethod
    def _missing_(cls, value):
        return cls.LOW


class Colour(enum.StrEnum):
    RED = enum.auto()


def work(planet, access):
    return planet.mass, Planet.TERRA, list(Planet), access | Access.WRITE, list(Access), Level(9), f"{Colour.RED}"


result = call(work, Planet.MARS, Access.READ)
print(result, result[1] is Planet.EARTH, result[3] is Access.BOTH)
