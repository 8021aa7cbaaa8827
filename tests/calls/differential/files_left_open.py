import atexit
import gzip
import multiprocessing
import pathlib

from chosen import Pool

log = None


class Holder:
    pass


def work(number):
    global log
    if log is None:
        log = open("log", "w")  # noqa: SIM115
        Holder.packed = gzip.open("packed", "wt")  # noqa: SIM115
        atexit.register(Holder.packed.close)
        atexit.register(pathlib.Path("at-exit").write_text, "ran")
    print(number, file=log)
    print(number, file=Holder.packed)


if __name__ == "__main__":
    with Pool(1, multiprocessing.get_context("spawn")) as pool:  # a forked worker ends without flushing anything
        list(pool.map(work, range(3)))
    print(
        [pathlib.Path(name).read_text() for name in ("log", "at-exit")],
        gzip.decompress(pathlib.Path("packed").read_bytes()),
    )
