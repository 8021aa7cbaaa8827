"""Store what has been used: sums by hour, the cluster's load, and each job's use over time."""
