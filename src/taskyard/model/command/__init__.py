"""A submission, and how its placeholders turn into each task's command."""
