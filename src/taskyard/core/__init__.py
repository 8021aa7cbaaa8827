"""The scheduler, which decides where and when tasks run. It has no I/O, clock, thread or unseeded randomness.

Code outside this package imports only `scheduler.py`. `events.py` lists what can happen, `handlers.py` leads from each
event to the code that carries it out, and `views` answers questions.
"""
