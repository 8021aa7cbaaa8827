"""Taskyard against its targets: `make bench`, or `python -m benchmarks`. See docs/development/benchmarks.md."""
