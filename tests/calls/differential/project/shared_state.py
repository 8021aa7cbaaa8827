import types

OPTIONS = {"scale": 1}
MISSING = object()
WEIGHTS = list(range(3))
state = types.SimpleNamespace(device=None)


def look_up(key):
    return OPTIONS.get(key, MISSING)


def helper():
    return "original"


def describe():
    return helper(), state.device, WEIGHTS
