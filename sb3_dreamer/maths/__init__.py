"""Pure functions of tensors, and the records that carry them."""
