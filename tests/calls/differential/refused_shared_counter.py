import multiprocessing

from chosen import call

counter = multiprocessing.Value("i", 0)


def work():
    counter.value += 1


call(work)
print(counter.value)
