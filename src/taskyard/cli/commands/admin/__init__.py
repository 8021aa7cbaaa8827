"""The commands that manage the server, its machines, its users and this installation."""
