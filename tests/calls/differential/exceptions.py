import subprocess

from chosen import Pool


class Refused(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


def fail(how):
    if how == "own":
        raise Refused(3) from KeyError("inner")
    if how == "group":
        raise ExceptionGroup("several", [Refused(1), ValueError(2)])
    if how == "note":
        error = KeyError("key")
        error.add_note("a note")
        raise error
    if how == "exit":
        raise SystemExit(4)
    if how == "interrupt":
        raise KeyboardInterrupt
    if how == "command":
        subprocess.run(["false"], check=True)
    open("missing")  # noqa: SIM115


with Pool(1) as pool:
    for how in ("own", "group", "note", "exit", "interrupt", "command", "file"):
        error = pool.submit(fail, how).exception()
        print(repr(error), vars(error), isinstance(error, Refused), "in fail" in str(error.__cause__))
    print(
        pool.submit(fail, "file").exception().filename, "inner" in str(pool.submit(fail, "own").exception().__cause__)
    )
