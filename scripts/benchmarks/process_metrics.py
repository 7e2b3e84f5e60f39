"""Measurements of a whole job. Each metric returns one value per measurement of its batch."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shmem.bench.operations import OPERATIONS
from shmem.bench.timing import REWRITE_BYTES

from .jobs import run_job
from .libraries import LIBRARIES, Library
from .measurement import SHMEM, Measurement

type Metric = Callable[[list[Measurement]], list[float]]

_ALLREDUCE_PROGRAMS = {
    "shmem": "import shmem; shmem.allreduce(total, one); n_pes = shmem.n_pes()",
    "mpi": "from mpi4py.MPI import COMM_WORLD as w; w.Allreduce(one, total); n_pes = w.size",
}
_FIRST_CALLS_PROGRAM = """
import numpy, shmem
pe, n_pes = shmem.my_pe(), shmem.n_pes()
left, right = (pe - 1) % n_pes, (pe + 1) % n_pes
source, target = shmem.full(1, float(pe)), numpy.zeros(1)
shmem.allreduce(target, source)
assert target[0] == sum(range(n_pes))
shmem.get(target, source, right)
assert target[0] == right
shmem.sendrecv(target, source, right, left)
assert target[0] == left
shmem.barrier_all()
"""


def _time_job(library: Library, pes: int, **variables: str) -> float:
    program = (
        "import numpy; one, total = numpy.ones(1), numpy.zeros(1); "
        f"{_ALLREDUCE_PROGRAMS[library.backend]}; assert total[0] == n_pes == {pes}"
    )
    start = time.perf_counter()
    run_job(library, pes, ["-c", program], **variables)
    return time.perf_counter() - start


def time_warm_start(library: Library, pes: int) -> float:
    """Return the seconds for a job that runs one allreduce, right after an identical job."""
    _time_job(library, pes)
    return _time_job(library, pes)


def time_cold_start(library: Library, pes: int) -> float:
    """Return the seconds for a job that runs one allreduce, with an empty compile cache."""
    with tempfile.TemporaryDirectory() as cache:
        return _time_job(library, pes, SHMEM_CACHE_DIR=cache)


def time_first_calls(library: Library, pes: int) -> float:
    """Return the seconds for a job with an allreduce, a get and a sendrecv, and an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        run_job(library, pes, ["-c", _FIRST_CALLS_PROGRAM], SHMEM_CACHE_DIR=cache)
        return time.perf_counter() - start


def measure_many_pes(batch: list[Measurement]) -> list[float]:
    """Return the quantities of `many_pes`, after a small job has filled the compile cache."""
    for pes in (2, batch[0].pes):
        arguments = ["-m", "benchmarks.many_pes", str(time.monotonic())]
        results = json.loads(run_job(LIBRARIES[SHMEM], pes, arguments))
    return [results[measurement.operation.partition("/")[2]] for measurement in batch]


def _make_usage_metric(name: str) -> Metric:
    arguments = ["-m", "benchmarks.resource_usage", name]
    return _make_metric(lambda library, pes: float(run_job(library, pes, arguments)))


def _make_metric(function: Callable[[Library, int], float]) -> Metric:
    return lambda batch: [function(LIBRARIES[batch[0].library], batch[0].pes)]


def measure_growth(batch: list[Measurement]) -> list[float]:
    """Return all quantities of one workload, such as `graph/capture`, from a single job."""
    first = batch[0]
    arguments = ["-m", "benchmarks.growth", first.name, str(first.size), first.memory]
    results = json.loads(run_job(LIBRARIES[SHMEM], first.pes, arguments))
    return [results[measurement.operation.partition("/")[2]] for measurement in batch]


def run_bench_command(batch: list[Measurement]) -> list[float]:
    """Return the seconds per call that `shmem-bench` reports."""
    (measurement,) = batch
    library = replace(LIBRARIES[SHMEM], launcher=["shmemrun", "--bind-to", "core"])
    size = str(measurement.size * OPERATIONS[measurement.name].count_blocks(measurement.pes))
    calls = "5000" if measurement.size < REWRITE_BYTES else "100"
    with tempfile.NamedTemporaryFile() as output:
        arguments = [str(library.python.with_name("shmem-bench")), measurement.name]
        arguments += ["-b", size, "-e", size, "-w", calls, "-n", calls]
        arguments += ["--memory", measurement.memory, "--json", output.name]
        run_job(library, measurement.pes, arguments)
        return [json.loads(Path(output.name).read_text())[0]["time_us"] / 1e6]


PROCESS_METRICS: dict[str, Metric] = {
    "warm_start": _make_metric(time_warm_start),
    "cold_start": _make_metric(time_cold_start),
    "first_calls": _make_metric(time_first_calls),
    "many_pes": measure_many_pes,
    "waiting_cpu": _make_usage_metric("waiting_cpu"),
    "own_shared_memory": _make_usage_metric("own_shared_memory"),
    "growth": measure_growth,
    "command": run_bench_command,
}
# These take seconds each, and vary little against their limits.
SINGLE_ROUND_METRICS = PROCESS_METRICS.keys() - {"warm_start", "command"}
