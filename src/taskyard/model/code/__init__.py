"""A job's code: what is recorded of it, how a snapshot is packed, and the files that come back."""
