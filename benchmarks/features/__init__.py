"""One benchmark for each feature that is timed against itself at another size, or against a plain operation."""
