"""The HTTP server and its TLS listener."""
