"""Kernels that call collectives. One order ticket of the world covers all of a kernel's calls."""

import copy
import ctypes
import threading

from shmem.abi.layout import CommState
from shmem.abi.state import process
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.scheduling.footprint import MemoryAccess
from shmem.scheduling.operation import Operation
from shmem.system.error_scope import call_on_error


def make_nested_comm(job: Job) -> Communicator:
    """Return the world's staging buffers with a separate order, for the holder of its ticket."""
    comm = copy.copy(job.world)
    comm.state = CommState(size=comm.size, rank=comm.rank)
    comm.address = ctypes.addressof(comm.state)
    comm.programs = {}
    return comm


def is_in_collective_kernel() -> bool:
    return bool(process.kernel_thread == threading.get_ident())


class CollectiveKernel(MemoryAccess):
    is_profiled = False
    may_wait = True

    def __init__(self, job: Job, kernel: Operation) -> None:
        super().__init__(kernel.reads, kernel.writes)
        self._job, self._kernel = job, kernel

    @property
    def comm(self) -> Communicator:
        return self._job.world

    def describe(self) -> str:
        return self._kernel.describe()

    def run(self, job: Job) -> None:
        try:
            with call_on_error(job.abort):  # peers may wait in collectives that it did not reach
                process.kernel_thread = threading.get_ident()
                self._kernel.run(job)
        finally:
            process.kernel_thread = 0
