import dataclasses
import os

RATE = 0.1
DATA = None
FOLDER = os.path.join("out", "default")
PATHS = {"input": "default", "obsolete": 1}
HANDLERS = []
OUTPUTS = {"folder": os.path.join("out", "default")}


@dataclasses.dataclass
class Settings:
    epochs: int = 1
    name: str = "default"


class Limits:
    most = 10


settings = Settings()


def set_rate(rate):
    global RATE
    RATE = rate


def scale(number):
    return number * RATE


def outputs():
    return OUTPUTS


def describe():
    return RATE, FOLDER, PATHS, settings, Limits.most, scale(10)
