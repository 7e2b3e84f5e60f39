"""The utility modules of mpi4py."""
