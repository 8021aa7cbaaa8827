"""Connections between Taskyard's processes: sockets, TLS, WebSockets and large values."""
