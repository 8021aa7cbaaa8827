"""What the tests call. Runners import this, so it imports little."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time


class TwoArguments(Exception):
    def __init__(self, code, place):
        super().__init__(f"code {code} at {place}")
        self.code = code


class Falsy(Exception):
    def __bool__(self):
        return False


def note(name, line):
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def square(number):
    note("ran", number)
    return number * number


def wait_for_go(value=None):
    note("pids", os.getpid())
    while not os.path.exists("go"):
        time.sleep(0.01)
    return value


def square_or_wait(number, special):
    note("ran", number)
    if number == special:
        wait_for_go()
    return number * number


def square_or_end(number, special, how):
    note("ran", number)
    if number == special:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if how == "segfault":
            ctypes.string_at(0)
        elif how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "spin":
            note("pids", os.getpid())
            while True:
                pass
        os._exit(how)
    return number * number


def fail(kind, *arguments):
    raise kind(*arguments)


def fail_holding_a_lock():
    raise ValueError("held", threading.Lock())


def fail_at_first():
    if os.environ["TASKYARD_ATTEMPT"] == "1":
        raise ValueError("not yet")
    return os.environ["TASKYARD_ATTEMPT"]


def say(number):
    print("out", number)
    print("err", number, file=sys.stderr)


def say_and_wait():
    print("so far so good")
    wait_for_go()


def surroundings():
    return os.getcwd(), os.environ.get("COLOUR")


def disturb(values):
    seen = os.getpid(), *surroundings(), os.popen("echo $COLOUR").read(), len(values)
    os.chdir("/")
    os.environ["COLOUR"] = "green"
    values.clear()
    return seen


def hold_memory(megabytes, *, wait=False):
    sys.held = b"x" * (megabytes * 2**20)
    return wait_for_go() if wait else os.getpid()


def overlap(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    return began, time.monotonic()


def blob_identity(value):
    """Return the identity of each file that could be the worker's copy of this value."""
    from taskyard import pickling

    stats = [entry.stat() for entry in os.scandir(pickling.blob_folder)]
    return tuple((stat.st_ino, stat.st_mtime_ns) for stat in stats if 0 <= stat.st_size - len(value) < 100)
