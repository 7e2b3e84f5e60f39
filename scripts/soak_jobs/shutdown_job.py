"""A soak job that runs under shmemrun, which then receives SIGTERM or SIGHUP."""

import os
import random
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from soak_jobs.job import HANG, LEFTOVER, WRONG_RESULT, Problem

_PROGRAM = Path(__file__).with_name("shutdown_program.py")


class ShutdownJob:
    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self.seed = seed
        self.n_pes = rng.choice((2, 3))
        self.signal = rng.choice((signal.SIGTERM, signal.SIGTERM, signal.SIGHUP))
        self.fault = self.signal.name
        self.handler_seconds = rng.choice((0.1, 3.0))

    def __str__(self) -> str:
        handler = f"handler of {self.handler_seconds} s"
        return f"seed {self.seed} ({self.n_pes} PEs; {self.fault} to shmemrun; {handler})"

    def run(self, timeout: float) -> list[Problem]:
        with tempfile.TemporaryDirectory() as name:
            output_directory = Path(name)
            problems = self._run_launcher(output_directory, timeout)
            checkpoint_count = len(list(output_directory.glob("checkpoint*")))
            if self.signal == signal.SIGTERM and checkpoint_count != self.n_pes:
                problems.append(
                    (WRONG_RESULT, f"{checkpoint_count} checkpoints, expected {self.n_pes}")
                )
            for listing in output_directory.glob("resources*"):
                paths = filter(os.path.exists, listing.read_text().split())
                problems += [(LEFTOVER, path) for path in paths]
        return problems

    def _run_launcher(self, output_directory: Path, timeout: float) -> list[Problem]:
        command = [sys.executable, "-P", "-m", "shmem.launcher", "-n", str(self.n_pes), _PROGRAM]
        with subprocess.Popen(
            [*command, output_directory, str(self.handler_seconds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as launcher:
            try:
                if not wait([launcher.stdout], timeout):
                    return [(HANG, f"no PE was ready within {timeout} s")]
                launcher.send_signal(self.signal)
                _, errors = launcher.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                return [(HANG, f"shmemrun still ran {timeout} s after {self.fault}")]
            finally:
                launcher.kill()
        if len(list(output_directory.glob("resources*"))) != self.n_pes:
            return [(WRONG_RESULT, f"some PE did not start: {errors}")]
        return []
