"""SQLite and PostgreSQL behind the store's one interface."""
