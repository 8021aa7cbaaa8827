"""The scheduler. It has no I/O, clock, thread or unseeded randomness.

Its driver calls `advance` with the time, then any number of handlers (`submission`, `steering`, `membership`,
`attempts`), which only update the `Yard`, then `step`, which places tasks and returns the effects. The driver must
save the changes before it sends the messages, and must start again from `restore` if it cannot.
"""
