"""Metrics, charts, forecasts and the log of decisions."""
