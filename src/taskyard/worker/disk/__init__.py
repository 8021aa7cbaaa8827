"""The files that a worker's processes share: the journal, spooled output and results."""
