"""`concurrent.futures` executors whose workers are PEs of the job."""

from concurrent.futures import (
    ALL_COMPLETED,
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    InvalidStateError,
    TimeoutError,
    as_completed,
    wait,
)

from shmem.mpi4py.futures.pool import (
    MPICommExecutor,
    MPIPoolExecutor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from shmem.mpi4py.futures.util import collect, compose
from shmem.mpi4py.futures.workers import get_comm_workers

__all__ = [
    "ALL_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION", "BrokenExecutor", "CancelledError",
    "Executor", "Future", "InvalidStateError", "MPICommExecutor", "MPIPoolExecutor",
    "ProcessPoolExecutor", "ThreadPoolExecutor", "TimeoutError", "as_completed", "collect",
    "compose", "get_comm_workers", "wait",
]  # fmt: skip
