"""Loading and caching machine code, and the IR of the reduction loops."""
