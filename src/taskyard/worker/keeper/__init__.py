"""A keeper: the process that launches one attempt at a time, and supervises its process tree."""
