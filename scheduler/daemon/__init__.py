"""A scheduler replica: one module per loop, and the runner that they share."""
