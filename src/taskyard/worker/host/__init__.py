"""The worker's machine: its hardware, accounts and processes."""
