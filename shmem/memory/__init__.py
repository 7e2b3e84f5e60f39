"""The shared segment, its allocators, and alias analysis of arrays."""
