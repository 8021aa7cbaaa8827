import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
RATE = parser.parse_args().lr


def rate():
    return RATE
