"""Start and stop the local server and worker, directly or through systemd."""
