"""Taskyard against its targets: `make bench`, or `python -m benchmarks`. docs/performance.md has the method."""
