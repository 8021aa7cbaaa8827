import threading

from chosen import call

lock = threading.Lock()
local = threading.local()


class Cache:
    guard = threading.RLock()


def work():
    with lock, Cache.guard:
        local.value = 1
        return local.value


print(call(work))
