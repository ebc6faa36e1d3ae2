"""Decide, from plain facts, what is wrong. Nothing here imports torch."""
