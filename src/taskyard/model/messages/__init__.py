"""Where a server is, and the messages that it exchanges with workers and through tunnels."""
