"""The HTTP server, its TLS listener, and the routes outside the API."""
