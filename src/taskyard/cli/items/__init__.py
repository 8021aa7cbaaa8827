"""Read and check the lists and tables that a submission names."""
