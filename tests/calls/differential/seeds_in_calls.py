import random

from chosen import Pool

generator = random.Random(5)


def seeded(seed):
    random.seed(seed)
    return random.random()


def from_the_global_one(_):
    return generator.random()


with Pool(1) as pool:
    print(list(pool.map(seeded, range(2))), list(pool.map(from_the_global_one, range(3))))
