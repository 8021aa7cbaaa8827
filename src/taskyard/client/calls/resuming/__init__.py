"""`Executor(resume=NAME)`: recognise the calls that an earlier run of a program has already submitted."""
