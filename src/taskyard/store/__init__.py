"""Everything that is kept: a SQLite database, and one file of output for each job that printed anything."""
