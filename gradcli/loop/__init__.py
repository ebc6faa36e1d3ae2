"""Turn a training loop that someone else runs into events."""
