"""Decide how many workers each pool should have."""
