"""Who is let in, and what each caller may see and do."""
