"""The kinds of job: arrays, gangs, total CPUs, Python calls and replicas."""
