from unittest import mock

from chosen import call
from project import shared_state


def double(numbers):
    numbers[:] = [2 * number for number in numbers]


double(shared_state.WEIGHTS)
with mock.patch.object(shared_state, "helper", lambda: "patched"):
    print(call(shared_state.describe))
