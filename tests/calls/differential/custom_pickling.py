import copyreg

from chosen import call


class Handle:
    def __init__(self, name):
        self.name, self.stream = name, (letter for letter in name)


class Lazy:
    def __getstate__(self):
        return {"restored": True}


def rebuild(handle):
    return Handle, (handle.name,)


def work(handle, lazy):
    return next(handle.stream), lazy.restored, Handle("back")


copyreg.pickle(Handle, rebuild)
letter, restored, handle = call(work, Handle("there"), Lazy())
print(letter, restored, handle.name)
