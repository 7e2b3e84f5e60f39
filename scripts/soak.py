#!/usr/bin/env python3
"""Run random jobs with random faults, and count hangs, wrong results and leftovers.

A job follows from its seed, so `--seed S --jobs 1` repeats one, apart from the timing.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from soak_jobs.job import PROBLEM_KINDS, Problem, SoakJob, warm_up
from soak_jobs.shutdown_job import ShutdownJob

_SHUTDOWN_JOB_INTERVAL = 25  # in seeds
_CORES_PER_JOB = 4


def run_job(job: SoakJob | ShutdownJob, timeout: float, deadline: float) -> list[Problem] | None:
    return job.run(timeout) if time.monotonic() < deadline else None


def run_jobs(
    options: argparse.Namespace, deadline: float
) -> Iterator[tuple[SoakJob | ShutdownJob, list[Problem]]]:
    """Run one job at a time per worker, so that its descriptors and child pids identify the job."""
    seeds = range(options.seed, options.seed + options.jobs)
    # shmemrun unlinks stale segments, so its jobs start after the others' leftovers are counted.
    phases = (
        [SoakJob(seed) for seed in seeds if (seed + 1) % _SHUTDOWN_JOB_INTERVAL],
        [ShutdownJob(seed) for seed in seeds if not (seed + 1) % _SHUTDOWN_JOB_INTERVAL],
    )
    run = partial(run_job, timeout=options.limit, deadline=deadline)
    with ProcessPoolExecutor(options.parallel, multiprocessing.get_context("fork")) as workers:
        for jobs in phases:
            for job, problems in zip(jobs, workers.map(run, jobs), strict=True):
                if problems is not None:
                    yield job, problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100, help="default: 100")
    parser.add_argument("--seed", type=int, default=0, help="of the first job; default: 0")
    parser.add_argument(
        "--limit", type=float, default=20, help="seconds after which a job hangs; default: 20"
    )
    parser.add_argument("--seconds", type=float, default=3600, help="start no job after this long")
    parser.add_argument(
        "--parallel",
        type=int,
        default=max(1, os.process_cpu_count() // _CORES_PER_JOB),
        help=f"jobs that run at once; default: one per {_CORES_PER_JOB} cores",
    )
    options = parser.parse_args()

    warm_up()
    start_time = time.monotonic()
    faults: Counter[str] = Counter()
    problem_counts: Counter[str] = Counter()
    for job, problems in run_jobs(options, start_time + options.seconds):
        faults[job.fault] += 1
        problem_counts.update({kind for kind, _ in problems})
        for kind, text in problems:
            print(f"{kind}: {job}: {text}", flush=True)
    fault_summary = ", ".join(f"{count} {fault}" for fault, count in sorted(faults.items()))
    print(f"{faults.total()} jobs in {time.monotonic() - start_time:.0f} s ({fault_summary})")
    print(", ".join(f"{kind}: {problem_counts[kind]}" for kind in PROBLEM_KINDS))
    return int(bool(problem_counts) or faults.total() < options.jobs)


if __name__ == "__main__":
    sys.exit(main())
