"""The server: the commit loop around the core and the store, the HTTP API, and the links to workers."""
