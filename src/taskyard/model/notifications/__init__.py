"""Notifications of jobs: their targets, who may name which, and the messages."""
