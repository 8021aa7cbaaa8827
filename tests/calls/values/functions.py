"""What the tests of stored values run as calls."""

import logging
import os
import time

import numpy


def echo(value):
    return value


def add_in_place(array, amount):
    array += amount
    return float(array.sum())


def filled(size, number):
    return numpy.full(size // 8, float(number))


def filled_unless_slow_or_fatal(size, number, slow, fatal):
    if number == fatal:
        os._exit(3)
    while number == slow and not os.path.exists("go"):
        time.sleep(0.01)
    return filled(size, number)


_pipes_to_children = []


def filled_after_a_fork(size, number):
    """Return an array of `number`. For an odd one, a forked child returns another during the next call."""
    if number % 2:
        reader, writer = os.pipe()
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)
            return filled(size, -1)
        os.close(reader)
        _pipes_to_children.append(writer)
    elif _pipes_to_children:
        os.close(_pipes_to_children.pop())
        os.wait()
    return filled(size, number)


def status_of_child_that_raises(kind, *arguments):
    if not (child := os.fork()):
        raise kind(*arguments)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def filled_and_logged(size, records):
    for number in range(records):
        logging.getLogger("values").warning("record %d", number)
    return filled(size, 1)


def mapped_file_after_go(array):
    while not os.path.exists("go"):
        time.sleep(0.01)
    return mapped_file(array)


def mapped_file(array):
    """Return the inode of the file that this array is mapped from, or 0."""
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            start, stop = (int(each, 16) for each in fields[0].split("-"))
            if start <= array.ctypes.data < stop:
                return int(fields[4])
    raise LookupError("the array is nowhere")


def disk_used_by_segments(_):
    """Return how many bytes of the segments in this runner's cache have been written."""
    from taskyard import pickling
    from taskyard.model.blob_names import is_segment

    return sum(512 * entry.stat().st_blocks for entry in os.scandir(pickling.blob_folder) if is_segment(entry.name))


kept = []


def keep(array):
    """Keep an argument in a global, and return the inode of its file."""
    kept.append(array)
    return mapped_file(array)


def kept_numbers():
    return [set(numpy.unique(array)) for array in kept]


def keep_in_child(array):
    """Leave an argument to a forked child, which writes its distinct numbers to `seen` once `go` exists."""
    if not os.fork():
        while not os.path.exists("go"):
            time.sleep(0.01)
        with open("seen", "w") as seen:
            print(*numpy.unique(array), file=seen)
        os._exit(0)
    return mapped_file(array)


def segment_of(array):
    """Return the inode and all bytes of the file that an argument is mapped from."""
    from taskyard import pickling

    entry = {entry.inode(): entry for entry in os.scandir(pickling.blob_folder)}[mapped_file(array)]
    with open(entry.path, "rb") as file:
        return entry.inode(), file.read()
