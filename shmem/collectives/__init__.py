"""The operations of collectives, and the cache of their programs."""
