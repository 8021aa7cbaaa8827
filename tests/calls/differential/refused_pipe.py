import multiprocessing

from chosen import call


def work(end):
    end.send("hello")


ours, theirs = multiprocessing.Pipe()
call(work, theirs)
print(ours.recv())
