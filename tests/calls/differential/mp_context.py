import multiprocessing

from chosen import Pool

SCALE = 3


def work(number):
    return number * SCALE, multiprocessing.current_process().name == "MainProcess"


if __name__ == "__main__":
    with Pool(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        print(list(pool.map(work, range(3))))
