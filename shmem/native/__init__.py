"""Numba source of the runtime. It is compiled only on a miss in the object cache."""
