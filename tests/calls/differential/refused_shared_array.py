import multiprocessing

from chosen import call


def start(given):
    global numbers
    numbers = given


def work():
    numbers[0] = 1


shared = multiprocessing.RawArray("i", 1)
call(work, initializer=start, initargs=(shared,))
print(shared[0])
