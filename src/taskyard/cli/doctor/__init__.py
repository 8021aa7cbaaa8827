"""The checks of `taskyard doctor`. They start nothing and change nothing."""
