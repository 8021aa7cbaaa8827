"""The routes of the HTTP API, and the few beside it."""
