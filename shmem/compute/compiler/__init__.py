"""The compiler of users' kernels. Importing it loads Numba."""
