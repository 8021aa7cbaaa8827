"""Whole backups: a folder with a copy of the database, the files that it refers to, and the server's options."""
