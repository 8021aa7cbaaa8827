"""Record a job's code at its submission, send it to the server, and fetch the files that its tasks wrote."""
