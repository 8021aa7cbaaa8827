import functools

from chosen import Pool


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self, step):
        self.count += step
        return self.count


def grow(items, item):
    items.append(item)
    return items


with Pool(1) as pool:
    print(list(pool.map(Counter(), [1, 2])), list(pool.map(functools.partial(grow, []), "ab")))
