import copy
import pickle

from chosen import call


class Model:
    def __init__(self, size):
        self.size = size


def load():
    with open("model.pickle", "rb") as file:
        model = copy.deepcopy(pickle.load(file))
    model.size += 1
    return pickle.dumps(model)


with open("model.pickle", "wb") as file:
    pickle.dump(Model(1), file)
print(pickle.loads(call(load)).size)
