"""What `run` does while its job runs: forward input, and show output and progress."""
