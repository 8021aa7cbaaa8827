from chosen import Pool
from project import config


class Model:
    weights = None

    def predict(self, number):
        return number * Model.weights * config.RATE


def start():
    Model.weights = 3
    config.set_rate(2)


with Pool(2, initializer=start) as pool:
    print(list(pool.map(Model().predict, range(6))))
