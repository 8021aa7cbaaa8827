"""Carry requests to the replicas of services, and to the ports of jobs."""
