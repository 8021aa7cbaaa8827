"""`taskyard top`: its tables, and the live view of them."""
