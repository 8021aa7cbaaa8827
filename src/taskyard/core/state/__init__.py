"""The scheduler's state: jobs, their tasks, the ledger of who holds what, and timers."""
