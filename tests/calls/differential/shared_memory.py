from multiprocessing import shared_memory

from chosen import call


def work(name):
    memory = shared_memory.SharedMemory(name)
    memory.buf[0] += 1
    memory.close()


memory = shared_memory.SharedMemory(create=True, size=1)
call(work, memory.name)
call(work, memory.name)
print(memory.buf[0])
memory.close()
memory.unlink()
