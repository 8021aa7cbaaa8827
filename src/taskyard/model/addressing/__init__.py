"""How jobs and tasks are named: selectors for users, and indexes and spans of positions within a job."""
