"""Start a script, see it to its end, and gather its ranks."""
