from chosen import Pool

TABLE = list(range(100_000))


def take(_):
    return TABLE.pop()


def size():
    return len(TABLE)


with Pool(1) as pool:
    print(list(pool.map(take, range(3))), pool.submit(size).result(), pool.submit(take, 0).result())
