"""Standby servers, and what each server knows of the others."""
