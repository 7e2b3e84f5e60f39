"""`python -m mpi4py PROGRAM`, or `python -m shmem.mpi4py PROGRAM` under any launcher."""

from shmem.mpi4py.run import main

if __name__ == "__main__":
    main()
