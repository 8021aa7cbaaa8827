import numpy
from chosen import Pool


def divide():
    try:
        return numpy.ones(1) / 0
    except FloatingPointError:
        return str(numpy.array([1 / 3]))


def draw(_):
    return int(numpy.random.randint(10**6))


numpy.seterr(divide="raise")
numpy.set_printoptions(precision=2)
numpy.random.seed(7)
with Pool(1) as pool:
    print(list(pool.map(draw, range(3))), pool.submit(divide).result())
