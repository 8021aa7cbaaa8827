"""What a worker makes ready before a job's first task: its snapshot, its environment and its setup command."""
