"""Timeouts that do not expire while a PE is at a debugger prompt.

The launcher publishes the time at which the last prompt ended, and every timeout restarts then.
"""

import contextlib
import math
import os
import time

from shmem.system.linux import create_memfd
from shmem.system.processes import get_descriptor_path, is_memfd

_VARIABLE = "SHMEMRUN_PAUSE"
_FILE_NAME = "shmemrun-pause"

_own_resume_time = 0.0  # of the jobs that this process launched; infinite during a pause


class PauseFile:
    """The launcher's side. PEs need the variables in `environment`."""

    def __init__(self) -> None:
        self._fd = create_memfd(_FILE_NAME)
        self.environment = {_VARIABLE: get_descriptor_path(self._fd)}
        self._is_paused = False

    def set_paused(self, is_paused: bool) -> None:
        global _own_resume_time
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            _own_resume_time = math.inf if is_paused else time.monotonic()
            os.pwrite(self._fd, f"{_own_resume_time:32}".encode(), 0)

    def close(self) -> None:
        self.set_paused(False)
        os.close(self._fd)


def read_resume_time() -> float:
    """Return when the last debugger prompt ended: 0 if there was none, infinity during one."""
    path = os.environ.get(_VARIABLE, "")
    with contextlib.suppress(OSError, ValueError):
        if is_memfd(path, _FILE_NAME):
            with open(path, "rb") as file:
                return max(_own_resume_time, float(file.read()))
    return _own_resume_time


def has_expired(deadline: float, timeout: float) -> bool:
    """Return whether `deadline` has passed, and `timeout` seconds since the last prompt too."""
    now = time.monotonic()
    return now >= deadline and now >= read_resume_time() + timeout
