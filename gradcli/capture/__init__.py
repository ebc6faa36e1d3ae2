"""Observe a pass and return facts. No opinions, and no effect on any result."""
