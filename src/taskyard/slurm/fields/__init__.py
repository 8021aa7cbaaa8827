"""The fields that `squeue`, `sacct`, `sstat`, `sinfo` and `scontrol show` can print."""
