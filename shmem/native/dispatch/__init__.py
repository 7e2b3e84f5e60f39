"""The fast paths: entry points that decode Python arguments in compiled code."""
