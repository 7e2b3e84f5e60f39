"""The shmem backend of the benchmarks: allocation, and binding of calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

import shmem

from .operations import get_variable_counts
from .timing import BoundCall
from .workload import Allocate, Workload

MEMORY_KINDS = ("heap", "ordinary")


class ShmemGroup:
    """The `timing.Group` of all PEs of the job."""

    def __init__(self) -> None:
        self.pe: int = shmem.my_pe()
        self.n_pes: int = shmem.n_pes()
        self.barrier: Callable[[], object] = shmem.barrier_all

    def reduce_max(self, value: float) -> float:
        return max(shmem.allgather_object(value))

    def reduce_sum(self, value: int) -> int:
        return sum(shmem.allgather_object(value))


@contextmanager
def open_allocator(memory: str) -> Iterator[Allocate]:
    """Yield an allocator for `memory`. Its heap arrays are freed at the end of the block."""
    arrays: list[np.ndarray] = []

    def allocate_heap(length: int, dtype: np.dtype) -> np.ndarray:
        arrays.append(shmem.empty(length, dtype))
        return arrays[-1]

    yield allocate_heap if memory == "heap" else np.empty
    # Skipped after an error: freeing is collective, and the other PEs may not reach it.
    for array in arrays:
        shmem.free(array)


def bind_workload(workload: Workload) -> BoundCall:
    """Return the public function that runs a workload, and its arguments."""
    operation, shape = workload.operation, workload.shape
    if operation.name == "barrier":
        return shmem.barrier_all, ()
    args: list[Any] = [workload.target, workload.source]
    if operation.rooted:
        args.append(shape.root)
    if operation.reduces and workload.op != "sum":
        args.append(workload.op)
    if operation.name == "collect":
        args.append(operation.input_length(shape))
    if operation.name == "alltoallv":
        args += [get_variable_counts(shape)] * 2
    if operation.name in ("sendrecv", "put"):
        args.append(shape.right)
    if operation.name in ("sendrecv", "get"):
        args.append(shape.left)
    return getattr(shmem, operation.name), tuple(args)


def capture_workloads(workloads: list[Workload], cleanup: ExitStack) -> Callable[[], object]:
    """Record the workloads' calls in one graph, and return its replay."""
    with shmem.capture() as graph:
        for workload in workloads:
            call, args = bind_workload(workload)
            call(*args)
    cleanup.callback(graph.close)
    replay: Callable[[], object] = graph.replay
    return replay
