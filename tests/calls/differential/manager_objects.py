import multiprocessing

from chosen import Pool


def work(queue, table, lock, number):
    with lock:
        table[number] = number * number
    queue.put(number)


with multiprocessing.Manager() as manager, Pool(2) as pool:
    shared = manager.Queue(), manager.dict(), manager.Lock()
    for future in [pool.submit(work, *shared, number) for number in range(3)]:
        future.result()
    print(sorted(shared[0].get() for _ in range(3)), sorted(shared[1].items()))
