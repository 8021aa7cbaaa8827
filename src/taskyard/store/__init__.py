"""Everything that the server keeps on disk: a SQLite or PostgreSQL database, and files for output, input and blobs."""
