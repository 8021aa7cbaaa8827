"""A worker: a supervisor, the agent that talks to the server, and a keeper for each running attempt."""
