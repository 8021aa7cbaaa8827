"""Listings, reports and descriptions of jobs, for the command line and the pages alike."""
