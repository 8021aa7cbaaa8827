"""Replay a workload on the real core, with virtual workers and virtual time. Nothing here decides what runs where."""
