"""One backend per Python interface, and the data that they share.

A `Backend` is a `shmem.bench.timing.Group` with a method `make_{workload}_case` per workload.
"""
