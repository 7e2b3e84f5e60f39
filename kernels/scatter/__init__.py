"""`scatter_reduce`."""
