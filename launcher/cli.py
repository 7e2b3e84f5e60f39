"""The shmemrun command."""

import contextlib
import gc
import os
import sys

from shmem.launcher.supervisor import Supervisor
from shmem.system.errors import ShmemError

# These load while the reaper starts.
lazy from shmem.bootstrap import mpi4py_alias
lazy from shmem.launcher.hostfile import is_local_host
lazy from shmem.launcher.info import print_info
lazy from shmem.launcher.job_runner import JobRunner
lazy from shmem.launcher.mpiexec import exec_mpiexec
lazy from shmem.launcher.options import parse_arguments, print_ignored_options
lazy from shmem.launcher.programs import LaunchError


def main(arguments: list[str] | None = None) -> int:
    # Open descriptors 0 to 2 if they are closed, so that no PE's pipe gets those numbers.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    try:
        with contextlib.ExitStack() as stack:
            supervisor = stack.enter_context(contextlib.closing(Supervisor()))
            job, programs = parse_arguments(sys.argv[1:] if arguments is None else arguments)
            if job.info:
                print_info()
                return 0
            if job.merge_stderr_to_stdout:
                os.dup2(1, 2)
            if job.heap_size is not None:
                os.environ["SHMEM_SYMMETRIC_SIZE"] = job.heap_size
            if job.mpi4py:
                os.environ[mpi4py_alias.VARIABLE] = "1"
            if not all(is_local_host(program.host) for program in programs):
                supervisor.close()
                exec_mpiexec(job, programs)
            print_ignored_options(job)
            return JobRunner(job, len(programs), supervisor, stack).run(programs)
    except (LaunchError, ShmemError, OSError, ValueError) as error:
        print(f"shmemrun: {error}", file=sys.stderr)
        return error.status if isinstance(error, LaunchError) else 1
    finally:
        gc.freeze()  # the collections at exit would take longer than the end of the job
