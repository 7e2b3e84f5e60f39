"""Times an allreduce of float32 across hosts, with shmem and with flat mpi4py.

Both libraries use shared memory within a host.

scripts/two_hosts.sh shmemrun --hosts host0:2,host1:2 scripts/hosts_allreduce.py [SIZE...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI

import shmem
from shmem.system.settings import parse_size

ROUNDS, CALLS = 7, 10


def time_call(call: Callable[[], object]) -> float:
    """Return the mean seconds per call on the slowest PE."""
    call()
    shmem.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    mean = np.array([(time.perf_counter() - start) / CALLS])
    shmem.allreduce(mean, mean, "max")
    return float(mean[0])


def main() -> None:
    pe, n_pes = shmem.my_pe(), shmem.n_pes()
    for size in sys.argv[1:] or ["1MiB"]:
        pattern = np.arange(parse_size(size) // 4, dtype=np.float32) % 1000
        source, target = pattern + pe, np.empty_like(pattern)
        calls = {
            "shmem": partial(shmem.allreduce, target, source),
            "mpi4py": partial(MPI.COMM_WORLD.Allreduce, source, target),
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                target[:] = -1
                times[name].append(1e6 * time_call(call))
                np.testing.assert_array_equal(target, n_pes * pattern + sum(range(n_pes)))
        for name, values in times.items() if pe == 0 else ():
            median, best = statistics.median(values), min(values)
            print(f"{size:>8} {name:<7} median {median:8.0f} us, best {best:8.0f} us")


if __name__ == "__main__":
    main()
