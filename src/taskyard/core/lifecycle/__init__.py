"""What happens to jobs, tasks and workers between their arrival and their end."""
