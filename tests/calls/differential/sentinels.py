from chosen import Pool

MISSING = object()


def first(value=MISSING):
    return value is MISSING


def second(*, value=MISSING):
    return value is MISSING and first()


with Pool(1) as pool:
    print([pool.submit(function).result() for function in (first, second, first)])
