"""A failure here means that numpy, pandas or Dask has changed a private part on which `taskyard/internals` relies."""

import concurrent.futures
import sys
import threading

import dask
import numpy
import pandas

from taskyard.internals import numpy as numpy_internals
from taskyard.internals.dask import SizedForDask
from taskyard.internals.pandas import changed_options


def test_the_functions_of_numpy_random_belong_to_one_named_generator():
    module, name = numpy_internals.GLOBAL_GENERATOR
    numpy.random.seed(1)
    assert getattr(sys.modules[module], name).rand() == numpy.random.RandomState(1).rand()
    assert numpy.random.rand() == numpy.random.RandomState(1).rand(2)[1]


def test_numpy_shows_whether_its_generator_was_seeded():
    numpy.random.seed(1)
    assert numpy_internals.was_seeded()
    numpy.random.set_bit_generator(numpy.random.MT19937())  # as it is after the import
    assert not numpy_internals.was_seeded()


def test_pandas_shows_which_options_were_changed():
    before = changed_options()
    with pandas.option_context("display.max_rows", 3):
        assert changed_options() == before | {"display.max_rows": 3}


def test_dask_asks_an_executor_how_many_calls_to_give_it():
    count = 70  # more than Dask would choose by itself
    everyone = threading.Barrier(count, timeout=20)

    class Wide(concurrent.futures.Executor, SizedForDask):
        def _calls_at_once(self):
            return count

        def submit(self, function, *arguments):
            return threads.submit(function, *arguments)

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        places = dask.compute(*(dask.delayed(lambda _: everyone.wait())(n) for n in range(count)), scheduler=Wide())
    assert sorted(places) == list(range(count))
