"""Starts jobs, and detects other processes that would perturb the timings."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from .libraries import Library
from .measurement import ComparisonError

JOB_TIMEOUT = 600
BUSY_LOAD = 0.2  # of a core
_KERNEL_THREAD = 0x200000  # PF_KTHREAD
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def run_job(library: Library, pes: int, arguments: list[str], **variables: str) -> str:
    """Run Python with `arguments` on `pes` PEs, and return the job's stdout."""
    with subprocess.Popen(
        library.make_command(pes, arguments),
        env=library.make_environment(pes) | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            output, errors = job.communicate(timeout=JOB_TIMEOUT)
        finally:
            job.send_signal(signal.SIGTERM)  # not SIGKILL: the launcher must end its PEs
    if job.returncode:
        raise ComparisonError(f"{library.title} failed on {pes} PEs:\n{output}{errors}")
    return output


def find_busy_processes(seconds: float = 0.5) -> list[str]:
    """Return a description of each process that is busy during the next `seconds`."""
    before = _read_cpu_seconds()
    time.sleep(seconds)
    after = _read_cpu_seconds()
    loads = {name: (after[name] - before.get(name, 0)) / seconds for name in after}
    return [f"{name}: {load:.0%}" for name, load in loads.items() if load > BUSY_LOAD]


def _read_cpu_seconds() -> dict[str, float]:
    cpu_times = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has just ended
            pid_and_name, _, rest = path.read_text(errors="replace").rpartition(")")
            fields = rest.split()
            flags, user_ticks, system_ticks = (int(fields[index]) for index in (6, 11, 12))
            if not flags & _KERNEL_THREAD:
                cpu_times[pid_and_name + ")"] = (user_ticks + system_ticks) / _TICKS_PER_SECOND
    return cpu_times
