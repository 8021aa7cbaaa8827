"""Measure what tasks use, and keep them from taking the CPUs and the memory of their neighbours."""
