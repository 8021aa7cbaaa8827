import multiprocessing

import numpy
from chosen import Pool

output = numpy.lib.format.open_memmap("output.npy", mode="w+", shape=(2, 3))
factors = numpy.frombuffer(multiprocessing.RawArray("d", [1, 2, 3]))


def start(row):
    global second_row
    second_row = row


def work(index):
    output[0, index] = factors[index]
    second_row[index] = -factors[index]


with Pool(2, initializer=start, initargs=(output[1],)) as pool:
    list(pool.map(work, range(3)))
print(output)
