"""Reusable PEs that run functions, for `run` and the pytest plugin."""
