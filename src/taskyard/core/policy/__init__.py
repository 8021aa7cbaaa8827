"""The rules that say which task goes next, and which workers may take it."""
