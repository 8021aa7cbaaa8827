"""Join the tasks of a step into one MPI world, or stop them if that cannot be done."""
