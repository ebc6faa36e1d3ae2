"""Flags and YAML to one validated `Spec`. Nothing here imports torch."""
