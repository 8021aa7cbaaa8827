import multiprocessing

import numpy
from chosen import call

output = numpy.frombuffer(multiprocessing.RawArray("d", 3))


def work():
    output[0] = 1


call(work)
print(output)
