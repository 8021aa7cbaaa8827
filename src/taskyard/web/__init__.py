"""The web pages. They are a client of the HTTP API, so they can show and do only what it allows the visitor."""
