"""Run a pass again with one thing changed, and leave no mark."""
