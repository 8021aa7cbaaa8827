from chosen import Pool
from project.shared_state import MISSING, describe, look_up, state
from project.shared_state import OPTIONS as SETTINGS


def start(device):
    state.device = device


def work(scale):
    SETTINGS["scale"] = scale
    return look_up("scale"), look_up("rate"), look_up("other") is MISSING, describe()


SETTINGS["rate"] = 0.5
with Pool(1, initializer=start, initargs=("second",)) as pool:
    print(list(pool.map(work, [3, 4])))
