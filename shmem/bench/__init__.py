"""The `shmem-bench` command.

`timing`, `operations` and `workload` import only NumPy and the standard library, because
`scripts/compare.py` also runs them in the environments of the libraries it compares with.
"""
