"""The settings of the server and of its pools."""
