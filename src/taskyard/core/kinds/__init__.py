"""The kinds of job: arrays, gangs, total CPUs, Python calls, contexts and services.

To add a kind, write a subclass of `array.ArrayKind` in a module of its own, and name it in `catalog.kind_for`.
"""
