"""The subcommands. A module is imported only when one of its commands runs."""
