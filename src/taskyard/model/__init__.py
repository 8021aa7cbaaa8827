"""Typed data and its validation. Nothing here does I/O or imports another part of Taskyard."""
