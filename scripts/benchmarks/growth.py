"""A shmem program that runs one workload, and prints its times and peak memory as JSON.

The arguments are the workload, its size (bytes for a collective, otherwise a count), and the memory
kind.
"""

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import shmem
from shmem import kernels
from shmem.bench.library import ShmemGroup, bind_workload, open_allocator
from shmem.bench.timing import Case, time_calls
from shmem.bench.workload import Allocate

from .backends.data import make_workload
from .measurement import SHMEM, Measurement

WARM_UP_SIZE = 100
MIN_BYTES = 2**20  # smaller growth fits in memory that the process already holds
ROW_LENGTH = 16

type Times = dict[str, float]


def _time_call(call: Callable[[], object]) -> float:
    shmem.barrier_all()
    start = perf_counter()
    call()
    return perf_counter() - start


def _check_result(is_correct: bool) -> None:
    if not is_correct:
        sys.exit(f"wrong result in {sys.argv[1:]}")


def time_collective(name: str, size: int, allocate: Allocate) -> Times:
    group = ShmemGroup()
    data = make_workload(group, Measurement(SHMEM, "", group.n_pes, name, size), allocate)
    case = Case(*bind_workload(data), size, data.write_input, data.count_errors)
    seconds = min(time_calls(group, case, 1) for _ in range(3))
    _check_result(case.count_errors() == 0)
    return {"time": seconds}


def time_allocations(count: int, allocate: Allocate) -> Times:
    """Time the allocation of `count` arrays of many sizes, and freeing them in random order."""
    arrays: list[np.ndarray] = []
    make_time = _time_call(lambda: arrays.extend(shmem.full(1 + i % 100, i) for i in range(count)))
    _check_result(all((array == i).all() for i, array in enumerate(arrays)))
    order = np.random.default_rng(0).permutation(count).tolist()
    return {"make": make_time, "free": _time_call(lambda: [shmem.free(arrays[i]) for i in order])}


class _Steps:
    """`count` calls: a kernel and then an allreduce, on each row of a matrix."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self.values = np.arange(count // 2 * ROW_LENGTH).reshape(-1, ROW_LENGTH)
        self.doubled, self.total = (
            allocate(self.values.size, self.values.dtype).reshape(-1, ROW_LENGTH) for _ in range(2)
        )

    def issue(self, stream: shmem.Stream | None = None) -> None:
        for values, doubled, total in zip(self.values, self.doubled, self.total, strict=True):
            kernels.add(values, values, doubled, stream=stream)
            shmem.allreduce(total, doubled, stream=stream)

    def check(self) -> None:
        _check_result((self.total == 2 * shmem.n_pes() * self.values).all())


def time_graph(count: int, allocate: Allocate) -> Times:
    steps, graphs = _Steps(count, allocate), []

    def capture() -> None:
        with shmem.capture() as captured:
            steps.issue()
        graphs.append(captured)

    times = {"capture": _time_call(capture)}
    with graphs[0] as captured:
        times["first-replay"] = _time_call(captured.replay)
        times["replay"] = min(_time_call(captured.replay) for _ in range(5))
    steps.check()
    return times


def time_stream(count: int, allocate: Allocate) -> Times:
    steps = _Steps(count, allocate)
    with shmem.Stream() as stream:
        seconds = _time_call(lambda: (steps.issue(stream), stream.synchronize()))
    steps.check()
    return {"time": seconds}


def _read_peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(name: str, size: str, memory: str) -> None:
    group = ShmemGroup()
    workloads = {"allocations": time_allocations, "graph": time_graph, "stream": time_stream}
    measure = workloads.get(name, partial(time_collective, name))
    with open_allocator(memory) as allocate:
        measure(WARM_UP_SIZE, allocate)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the current size
        before = _read_peak_bytes()
        results = measure(int(size), allocate)
        results["memory"] = max(_read_peak_bytes() - before, MIN_BYTES)
    results = {quantity: group.reduce_max(value) for quantity, value in results.items()}
    if group.pe == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
