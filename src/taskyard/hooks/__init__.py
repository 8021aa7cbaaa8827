"""Act on other libraries when they are imported, without importing them."""
