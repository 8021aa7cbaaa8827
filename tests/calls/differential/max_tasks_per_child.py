import os

from chosen import Pool


def pid(_):
    return os.getpid()


if __name__ == "__main__":
    with Pool(1, max_tasks_per_child=2) as pool:
        pids = [pool.submit(pid, number).result() for number in range(4)]
    print([pids.index(each) for each in pids])
