"""A program that runs the installed tests of `concurrent.futures` on Taskyard's executor, and prints how many ran."""

import importlib
import sys
import unittest

import taskyard

_SHUTDOWN_TESTS = (
    "test_run_after_shutdown",
    "test_hang_issue12364",
    "test_cancel_futures",
)  # the rest name an executor


def _find(name, module):
    """Later releases split the one module into a package."""
    suite = importlib.import_module("test.test_concurrent_futures")
    return getattr(suite, name, None) or getattr(importlib.import_module(f"{suite.__name__}.{module}"), name)


def _tests(name, module, only=None):
    bases = _find("ExecutorMixin", "util"), _find(name, module), _find("BaseTestCase", "util")
    case = type(name, bases, {"executor_type": taskyard.Executor})
    return [case(test) for test in only or unittest.defaultTestLoader.getTestCaseNames(case)]


if __name__ == "__main__":
    tests = [
        *_tests("ExecutorTest", "executor"),
        *_tests("WaitTests", "test_wait"),
        *_tests("AsCompletedTests", "test_as_completed"),
        *_tests("ExecutorShutdownTest", "test_shutdown", _SHUTDOWN_TESTS),
    ]
    outcome = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    print(f"\n{outcome.testsRun - len(outcome.skipped)}")
    sys.exit(not outcome.wasSuccessful())
