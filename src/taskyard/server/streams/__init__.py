"""Long-lived connections: workers' links, executors' sessions, and tasks' input."""
