"""OpenSHMEM 1.5, with the names and arguments of shmem4py."""
