"""A shmem program that prints, as JSON, the costs that grow with the number of PEs.

The argument is the value of `time.monotonic` just before the launcher was started.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

import shmem
from shmem.kernels.demos.graph import record_steps


def main(launch_time: float) -> None:
    shmem.barrier_all()
    start = time.monotonic()
    pe, pes = shmem.my_pe(), np.arange(shmem.n_pes())
    received = np.empty_like(pes)
    shmem.alltoall(received, pe * pes.size + pes)
    end = time.monotonic()
    assert (received == pes * pes.size + pe).all()

    a, b, result = shmem.full(16, pe), shmem.full(16, pe), shmem.zeros(16 * pes.size, int)
    with shmem.capture() as graph:
        record_steps(graph, a, b, result)
    graph.replay()
    assert (result == 3 * pes.repeat(16)).all()
    shmem.barrier_all()
    # The proportional set size divides each shared page among the processes that map it.
    kib = int(re.findall(r"Pss:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0])

    starts, ends, sizes = np.transpose(shmem.allgather_object((start, end, kib / 1024)))
    if pe == 0:
        times = {"start": starts.max() - launch_time, "alltoall": ends.max() - starts.max()}
        print(json.dumps(times | {"memory": sizes.mean()}))


if __name__ == "__main__":
    main(float(sys.argv[1]))
