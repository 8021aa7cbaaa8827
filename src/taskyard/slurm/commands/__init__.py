"""One module for each of Slurm's commands."""
