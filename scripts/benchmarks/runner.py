"""Takes measurements in interleaved rounds, and saves the latest result of each."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from rich.console import Console
from rich.progress import track

from .jobs import run_job
from .libraries import CPUS, LIBRARIES, ROOT, describe_machine
from .measurement import READ, SHMEM, TWO_HOSTS, ComparisonError, Measurement, Results
from .process_metrics import PROCESS_METRICS, SINGLE_ROUND_METRICS

RESULTS_FILE = ROOT / ".peers" / "results.json"
_JOB_ERRORS = (ComparisonError, subprocess.TimeoutExpired)

type Batch = list[Measurement]


def load_results(path: Path) -> tuple[str, Results]:
    """Return the description of the machine and the results that `save_results` wrote."""
    try:
        saved = json.loads(path.read_text())
        return saved["machine"], {Measurement(*fields): value for fields, value in saved["results"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ComparisonError(f"cannot load results from {path}: {error!r}") from None


def save_results(path: Path, results: Results) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = path.with_suffix(".tmp")
    saved = {"machine": describe_machine(), "results": list(results.items())}
    temporary_file.write_text(json.dumps(saved))
    temporary_file.replace(path)


def measure(
    measurements: Iterable[Measurement],
    rounds: int,
    seconds: float,
    time_limit: float = math.inf,
    on_progress: Callable[[Results], None] = lambda _: None,
) -> Results:
    """Return each measurement's median over `rounds`. Failures are printed and omitted.

    The jobs of a group, one per library, run in turn, so that a slow period of the machine affects
    all alike. After the first round, a group runs only if it can end within `time_limit` seconds.
    """
    groups: dict[tuple, dict[tuple[str, str], Batch]] = defaultdict(lambda: defaultdict(list))
    for m in measurements:
        # Each process metric needs its own job. All other measurements of a library share one.
        metric = (m.workload, m.name, m.size, m.memory) if m.workload in PROCESS_METRICS else ()
        groups[metric, m.pes][m.mode, SHMEM if m.mode == TWO_HOSTS else m.library].append(m)
    schedule = [
        (metric, pes)
        for index in range(rounds)
        for metric, pes in sorted(groups)
        if not (index and metric and metric[0] in SINGLE_ROUND_METRICS)
    ]
    deadline = time.monotonic() + time_limit
    durations: dict[tuple, float] = {}
    skip_counts: Counter[tuple] = Counter()
    samples: dict[Measurement, list[float]] = defaultdict(list)
    results: Results = {}
    for key in track(
        schedule,
        "Timing",
        auto_refresh=False,  # a refresh thread would compete with the PEs
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ):
        start = time.monotonic()
        if start + durations.get(key, -math.inf) > deadline:
            skip_counts[key] += 1
            continue
        for _, batch in sorted(groups[key].items()):
            values = _run_metric(batch) if key[0] else _time_cases(batch, seconds)
            for m in batch:
                if m in values:
                    samples[m].append(values[m])
                    results[m] = statistics.median(samples[m])
                else:
                    results.pop(m, None)
            batch[:] = values  # a failure is not repeated
            on_progress(results)
        durations[key] = time.monotonic() - start
    for (metric, pes), count in skip_counts.items():
        name = metric[0] if metric else "calls"
        message = f"The time limit left {rounds - count} of {rounds} rounds for {name} on {pes} PEs"
        print(message, file=sys.stderr)
    return results


def _run_metric(batch: Batch) -> Results:
    try:
        values = PROCESS_METRICS[batch[0].workload](batch) if batch else []
        return dict(zip(batch, values, strict=True))
    except _JOB_ERRORS as error:
        print(f"Failed: {batch[0]}\n{error}", file=sys.stderr)
        return {}


def _time_cases(batch: Batch, seconds: float) -> Results:
    """Time the cases of `batch`. If one ends its job, a new job continues with the next."""
    by_case = defaultdict(list)
    for m in batch:
        by_case[m._replace(variant="") if m.variant == READ else m].append(m)
    cases = list(by_case.values())
    results: Results = {}
    while cases:
        times, error = _run_workers(cases, seconds)
        if times is None:
            print(f"Failed to start: {error}", file=sys.stderr)
            break
        for case, values in zip(cases, times, strict=False):
            results.update(zip(case, values, strict=True))
        if error:
            location = cases[len(times)][0] if len(times) < len(cases) else "the end of the job"
            print(f"Failed: {location}\n{error}", file=sys.stderr)
        cases = cases[len(times) + 1 :]
    return results


def _run_workers(cases: list[Batch], seconds: float) -> tuple[list[list[float]] | None, str]:
    """Return the completed cases' times, or None if the job did not start, and the error."""
    first = cases[0][0]
    library = LIBRARIES[first.library].select_mode(first.mode)
    job = {
        "backends": {
            case[0].library: LIBRARIES[case[0].library].select_mode(first.mode).backend
            for case in cases
        },
        "pe_variable": library.pe_variable,
        "cpus": CPUS if library.is_bound else None,
        "mode": first.mode,
        "seconds": seconds,
        "cases": cases,
    }
    with tempfile.TemporaryDirectory() as directory:
        job_file, results_file = Path(directory, "job.json"), Path(directory, "times.txt")
        job_file.write_text(json.dumps(job))
        arguments = ["-m", "benchmarks.worker", str(job_file), str(results_file)]
        try:
            run_job(library, first.pes, arguments)
            error = ""
        except _JOB_ERRORS as failure:
            error = str(failure)
        if not results_file.exists():
            return None, error
        return list(map(json.loads, results_file.read_text().splitlines())), error
