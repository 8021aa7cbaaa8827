"""Work folders: a job's own copy of its snapshot on a worker, and what becomes of the files written in it."""
