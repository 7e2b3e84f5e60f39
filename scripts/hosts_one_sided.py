"""Times one-sided calls from the last PE to PE 0, which waits, and then computes with the GIL.

scripts/two_hosts.sh shmemrun --hosts host0,host1 scripts/hosts_one_sided.py
"""

import os
import statistics
import time
from collections.abc import Callable

import numpy as np

import shmem

SECONDS = 0.3


def time_call(call: Callable[[], object]) -> float:
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < SECONDS:
        call()
        timestamps.append(time.perf_counter())
    return statistics.median(np.diff(timestamps))


def main() -> None:
    pe, last_pe = shmem.my_pe(), shmem.n_pes() - 1
    element, phase_count, lock = shmem.zeros(1, int), shmem.zeros(1, int), shmem.new_lock()
    block, local = shmem.zeros(1 << 17, int), np.zeros(1 << 17, int)
    calls = {
        "get 8 B": lambda: shmem.g(element, 0),
        "put 8 B": lambda: shmem.p(element, time.perf_counter_ns(), 0),
        "atomic_fetch_add": lambda: shmem.atomic_fetch_add(element, 1, 0),
        "set_lock, clear_lock": lambda: (shmem.set_lock(lock), shmem.clear_lock(lock)),
        "get 1 MiB": lambda: shmem.get(local, block, 0),
        "put 1 MiB": lambda: shmem.put(block, local, 0),
        "iget 1,000 words": lambda: shmem.iget(local, block, 0, 1, 2, 1000),
        "iput 1,000 words": lambda: shmem.iput(block, local, 0, 2, 1, 1000),
    }
    for target in ("waits", "computes"):
        if pe == last_pe:
            for name, call in calls.items():
                print(f"{name:<21} PE 0 {target:<8} {1e6 * time_call(call):8.0f} us")
            shmem.atomic_inc(phase_count, 0)
        while pe == 0 and target == "computes" and phase_count[0] < 2:
            sum(range(10**6))
        shmem.barrier()


if __name__ == "__main__":
    # A core for each PE and its threads, as on separate hosts.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
    main()
