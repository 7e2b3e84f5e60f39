"""Kernels: their compilation, caches, operations and thread pool."""
