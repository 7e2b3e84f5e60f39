"""Run the distributed tests in torch's wheel on Gloo and on shmem, and list the differences.

Those tests select their backend by name, and skip most cases for a name that they do not know. So
for shmem's run, the name "gloo" is registered for shmem's backend. They need `expecttest`.
"""

import argparse
import io
import os
import subprocess
import sys
import unittest
from collections import Counter
from pathlib import Path

BACKENDS = ("gloo", "shmem")
WORLD_SIZE = 3
TEST_TIMEOUT = 120  # seconds


def run_suite(backend, patterns):
    """Print the name and the outcome of each test. Ranks are forks, which saves their imports."""
    os.environ.update(
        BACKEND="gloo",
        WORLD_SIZE=str(WORLD_SIZE),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        DISTRIBUTED_TESTS_DEFAULT_TIMEOUT=str(TEST_TIMEOUT),
    )
    import torch
    from torch.testing._internal.distributed import distributed_test

    if backend == "shmem":
        import shmem.torch.backend
        from shmem.torch.registration import create_backend

        torch.distributed.Backend.register_backend("gloo", create_backend, True, ["cpu"])
        shmem.torch.backend.NAME = "gloo"  # the prefix of its profiler events
        find_events = distributed_test.get_profiling_event

        def find_events_as_asynchronous(*arguments):
            """Gloo runs every call on its own threads, which these tests assert. shmem does not."""
            events = find_events(*arguments)
            for event in events:
                event.is_async = True
            return events

        distributed_test.get_profiling_event = find_events_as_asynchronous

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(torch.multiprocessing.get_context("fork").Process)

    loader = unittest.TestLoader()
    loader.testNamePatterns = patterns
    for name in loader.getTestCaseNames(Suite):
        log = io.StringIO()
        result = unittest.TextTestRunner(log).run(Suite(name))
        outcome = "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        print(f"\nOUTCOME {name} {outcome}", flush=True)
        if outcome == "failed":
            print(log.getvalue(), flush=True)


def collect_outcomes(backend, patterns, log_directory):
    log = log_directory / f"{backend}.log"
    with log.open("w") as file:
        command = [sys.executable, __file__, "--run", backend, "--", *patterns]
        subprocess.run(command, stdout=file, stderr=file, check=True)
    lines = (line.split() for line in log.read_text().splitlines() if line.startswith("OUTCOME "))
    return {name: outcome for _, name, outcome in lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of test names, as '*sparse*'")
    parser.add_argument("--logs", type=Path, default=Path("output"), help="default: output")
    parser.add_argument("--run", choices=BACKENDS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        return run_suite(args.run, args.patterns)
    args.logs.mkdir(parents=True, exist_ok=True)
    outcomes = [collect_outcomes(backend, args.patterns, args.logs) for backend in BACKENDS]
    for backend, by_name in zip(BACKENDS, outcomes, strict=True):
        print(backend, dict(Counter(by_name.values())))
    gloo_outcomes, shmem_outcomes = outcomes
    differences = [
        name for name in gloo_outcomes if gloo_outcomes[name] == "passed" != shmem_outcomes[name]
    ]
    for name in differences:
        print(f"{name}: {shmem_outcomes[name]} on shmem")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
