"""Points in time and recurrences as users write them, and the schedules that `--every` makes."""
