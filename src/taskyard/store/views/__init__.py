"""Read-only queries that answer the API."""
