"""A `Spec` to a model, batches, a loss and an optimizer."""
