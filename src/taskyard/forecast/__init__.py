"""Make forecasts on copies of a scheduler, for the server and the simulator alike."""
