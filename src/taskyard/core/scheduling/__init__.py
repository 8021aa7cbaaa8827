"""The scheduling cycle, with preemption, reservations and backlogs."""
