import functools

from chosen import Pool


@functools.cache
def fibonacci(number):
    return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)


@functools.lru_cache(maxsize=2, typed=True)
def square(number):
    return number * number


def work(number):
    return fibonacci(number), fibonacci.cache_info().misses, square(number), square.cache_info().maxsize


with Pool(1) as pool:
    print(list(pool.map(work, [30, 31])), pool.submit(square, 4).result(), pool.submit(fibonacci, 50).result())
