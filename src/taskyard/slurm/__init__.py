"""Slurm's commands, such as `sbatch` and `squeue`, implemented as a thin layer over the client."""
