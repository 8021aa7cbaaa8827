from chosen import Pool


class Once(type):
    instances = {}  # noqa: RUF012

    def __call__(cls):
        if cls not in Once.instances:
            Once.instances[cls] = super().__call__()
        return Once.instances[cls]


class Service(metaclass=Once):
    made = 0

    def __init__(self):
        Service.made += 1
        self.numbers = (number for number in range(9))


def work(_):
    return next(Service().numbers), Service.made


with Pool(1) as pool:
    print(list(pool.map(work, range(2))), pool.submit(work, 0).result())
with Pool(1) as pool:
    print(pool.submit(work, 0).result())
