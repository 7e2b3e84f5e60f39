"""The thread that detects the exit of a peer's process, and scans for deadlocks."""

import contextlib
import os
import select
import sys
import time

from shmem.job.status import JobStatus
from shmem.job.wait_monitor import WaitMonitor
from shmem.system.errors import GlobalExit, PeerError
from shmem.system.linux import open_pidfd, wait_readable
from shmem.system.thread_states import start_idle_thread

# After `global_exit`, the time that a PE has for a normal Python exit.
_EXIT_SECONDS = 1.0
# Each scan takes the GIL, so scans are rare while this PE runs.
_RUNNING_SCAN_SECONDS = 0.25
_BLOCKED_SCAN_SECONDS = 0.07
# The share of the cores that the scans of all PEs may take. A scan reads the state of every PE.
_MAX_SCAN_LOAD = 0.15


class PeerMonitor:
    """Polls the peers' pidfds, and fails the job if a peer exits without finalizing."""

    def __init__(
        self, job: JobStatus, wait_monitor: WaitMonitor, pids: dict[int, int], core_count: int
    ) -> None:
        self._wait_monitor = wait_monitor
        self._job = job
        self._pids = pids
        self._pes_per_core = len(pids) / core_count
        self._poller = select.poll()
        self._pe_by_pidfd: dict[int, int] = {}
        with contextlib.ExitStack() as descriptors:
            self._stop_fd = os.eventfd(0)
            opened = [self._stop_fd]
            descriptors.callback(lambda: list(map(os.close, opened)))
            for pe, pid in pids.items():
                if pe == job.pe:
                    continue
                if (pidfd := open_pidfd(pid)) is None:
                    self._handle_exit(pe)
                else:
                    opened.append(pidfd)
                    self._pe_by_pidfd[pidfd] = pe
            for fd in opened:
                self._poller.register(fd, select.POLLIN)
            self._thread = start_idle_thread("shmem-peer-monitor", self._monitor_peers)
            self._descriptors = descriptors.pop_all()

    def _monitor_peers(self) -> None:
        scan_time = time.monotonic() + _RUNNING_SCAN_SECONDS
        while True:
            ready = dict(self._poller.poll(max(0, 1000 * (scan_time - time.monotonic()))))
            if self._stop_fd in ready:
                return
            for pidfd in sorted(ready):
                self._poller.unregister(pidfd)
                self._handle_exit(self._pe_by_pidfd.pop(pidfd))
                self._handle_global_exit()
            if time.monotonic() >= scan_time:
                scan_time = self._scan() + time.monotonic()

    def _scan(self) -> float:
        """Scan for a deadlock, and return the seconds until the next scan."""
        start, is_blocked = time.thread_time(), False
        try:
            is_blocked = self._wait_monitor.scan()
        except Exception as error:  # the peers must not rely on a monitor that has failed
            self._job.abort(error)
        core_seconds = (time.thread_time() - start) * self._pes_per_core
        interval = _BLOCKED_SCAN_SECONDS if is_blocked else _RUNNING_SCAN_SECONDS
        return max(interval, core_seconds / _MAX_SCAN_LOAD)

    def _handle_exit(self, pe: int) -> None:
        if not self._job.has_finalized(pe):
            message = (
                f"PE {pe} (process {self._pids[pe]}) died without finalizing: it was killed or it "
                "crashed. See its output and exit status for the cause."
            )
            self._job.report(PeerError(message))

    def _handle_global_exit(self) -> None:
        """Force the exit of a PE that only computes, and so makes no call that could raise."""
        failure = self._job.failure()
        if isinstance(failure, GlobalExit) and not wait_readable([self._stop_fd], _EXIT_SECONDS):
            try:
                sys.stdout.flush()
            finally:
                os._exit(failure.status)

    def stop(self) -> None:
        os.eventfd_write(self._stop_fd, 1)
        self._thread.join()
        self._descriptors.close()
