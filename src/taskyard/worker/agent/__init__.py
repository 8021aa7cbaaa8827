"""The agent: the worker's process that talks to the server and starts tasks."""
