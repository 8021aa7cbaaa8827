"""The command line. Each group of commands is a module, loaded only when one of them runs."""
