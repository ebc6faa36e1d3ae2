"""Read live tensors, modules and frames without disturbing them."""
