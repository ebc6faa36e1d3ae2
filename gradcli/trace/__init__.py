"""Record one forward and backward pass, with no effect on any result."""
