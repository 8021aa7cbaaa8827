"""Say why a task waits."""
