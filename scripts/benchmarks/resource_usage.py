"""A shmem program that prints the resource usage that its argument names."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import shmem
from shmem.bench.library import ShmemGroup, bind_workload
from shmem.bench.operations import OPERATIONS, ProblemSize
from shmem.bench.workload import Workload

WAIT_SECONDS = 2
BLOCK_LENGTHS = (2, 2**12, 2**19)


def measure_waiting_cpu(group: ShmemGroup) -> float:
    """Return the highest CPU usage of any PE while the PEs wait for PE 0, in percent of a core."""
    group.barrier()
    start = time.process_time()
    if group.pe == 0:
        time.sleep(WAIT_SECONDS)
    group.barrier()
    return group.reduce_max(100 * (time.process_time() - start) / WAIT_SECONDS)


def measure_own_shared_memory(group: ShmemGroup) -> float:
    """Return the MiB per PE of flags and staging buffers, after collectives on private memory."""
    for name in ("allreduce", "allgather", "reduce_scatter", "alltoall", "alltoallv", "broadcast"):
        for count in BLOCK_LENGTHS:
            shape = ProblemSize(group.pe, group.n_pes, count)
            call, args = bind_workload(
                Workload(OPERATIONS[name], shape, np.dtype(np.float32), np.empty)
            )
            call(*args)
    shmem.barrier_all()
    # A file's blocks include pages that are reserved but untouched, which resident size omits.
    segments = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the descriptor of this listing
            if str(descriptor.readlink()).startswith(("/dev/shm/", "/memfd:")):
                status = descriptor.stat()
                segments[status.st_ino] = status.st_blocks * 512
    if not segments:
        sys.exit("found no open shared memory segment to measure")
    return sum(segments.values()) / group.n_pes / 2**20


if __name__ == "__main__":
    group = ShmemGroup()
    value = globals()[f"measure_{sys.argv[1]}"](group)
    if group.pe == 0:
        print(value)
