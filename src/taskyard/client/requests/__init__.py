"""The requests of the HTTP API, as the classes that `Client` is made of. Each has the methods for one subject."""
