"""Slurm's commands, as a thin layer over the client."""
