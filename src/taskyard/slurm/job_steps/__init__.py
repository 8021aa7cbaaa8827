"""Run the steps that `srun` starts inside a job."""
