"""One-sided operations."""
