"""Providers: one module for each thing that can start and stop workers."""
