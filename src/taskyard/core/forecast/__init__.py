"""Run the core forward in virtual time. That uses up its state, so it is done only to a copy."""
