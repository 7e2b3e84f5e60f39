"""`python -m mpi4py.futures PROGRAM`: rank 0 runs the program, and the others its tasks."""

from shmem.bootstrap import mpi4py_alias
from shmem.mpi4py.futures.pool import share_workers
from shmem.mpi4py.run import run_command_line

if __name__ == "__main__":
    mpi4py_alias.activate()
    with share_workers() as is_root:
        if is_root:
            run_command_line()
