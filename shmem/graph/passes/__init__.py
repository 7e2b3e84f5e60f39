"""The graph passes. `optimizer` runs them."""
