import warnings

from chosen import Pool


class Harmless(UserWarning):
    pass


def warn(category, text):
    warnings.warn(text, category, stacklevel=1)
    return "passed"


warnings.simplefilter("error")
warnings.filterwarnings("ignore", category=Harmless)
warnings.filterwarnings("ignore", message="known")
with Pool(1) as pool:
    for case in ((UserWarning, "new"), (Harmless, "new"), (UserWarning, "known issue"), (DeprecationWarning, "old")):
        future = pool.submit(warn, *case)
        print(repr(future.exception() or future.result()))
