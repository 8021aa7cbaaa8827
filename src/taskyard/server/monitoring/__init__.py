"""Metrics, charts and the log of decisions."""
