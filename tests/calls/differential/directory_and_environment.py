import os
import sys
import time

from chosen import call


def work():
    import late

    return (
        os.path.basename(os.getcwd()),
        os.environ["COLOUR"],
        "HOME" in os.environ,
        late.NAME,
        time.tzname,
        os.umask(0),
    )


os.mkdir("inner")
os.chdir("inner")
with open("late.py", "w") as file:
    file.write("NAME = 'late'")
sys.path.append(".")
os.environ.update(COLOUR="red", TZ="EST5")
os.environ.pop("HOME", None)
time.tzset()
os.umask(0o027)
print(call(work))
