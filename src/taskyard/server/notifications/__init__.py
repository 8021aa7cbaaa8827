"""Decide who is notified of a job, and deliver the messages that the store holds."""
