import os
import threading

from chosen import call


def work():
    threading.Timer(0.2, os.mkdir, ["made"]).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()


call(work)
print(os.path.exists("made"))
