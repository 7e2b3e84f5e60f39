"""The standard input of the PEs, and its job control.

PEs run in another session, so the kernel would let them read the terminal even while the job is in
the background, and they would consume the shell's input.
"""

import contextlib
import os
import select
import signal
import threading
import time
from math import inf
lazy import tempfile

from shmem.launcher.supervisor import ensure_descriptor_limit
from shmem.system import linux, processes
from shmem.system.debug_pause import read_resume_time

_READ_SYSCALL = {"x86_64": 0, "aarch64": 63}[os.uname().machine]
_POLL_SECONDS = 0.05
_RESCAN_SECONDS = 1.0
_CHUNK_BYTES = 1 << 16


def is_in_background() -> bool:
    """Return whether stdin is the controlling terminal and another process group owns it."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False


class StandardInput:
    """`fds` has the stdin of the PEs that `--stdin` names: descriptor 0, or else pipes."""

    def __init__(self, target: int | str, n_pes: int) -> None:
        pes = [target] if isinstance(target, int) else range(n_pes if target == "all" else 0)
        self.fds = dict.fromkeys(pes, 0)
        self._write_ends = []
        if len(pes) > 1 or is_in_background():
            ensure_descriptor_limit(2 * n_pes)
            for pe in pes:
                self.fds[pe], write_end = os.pipe()
                os.set_blocking(write_end, False)
                self._write_ends.append(write_end)
        self._statuses = [os.fstat(fd) for fd in self.fds.values()]
        self._pids: list[int] = []
        self._rescan_time = 0.0

    def start_forwarding(self) -> None:
        """Call this after the PEs have received `fds`."""
        if self._write_ends:
            for fd in self.fds.values():
                os.close(fd)
            threading.Thread(target=_forward_input, args=[self._write_ends], daemon=True).start()

    def has_background_reader(self) -> bool:
        """Return whether the job is in the background and one of its processes reads input."""
        if not is_in_background():
            self._rescan_time = 0.0
            return False
        if time.monotonic() >= self._rescan_time:
            self._pids = [pid for pid in linux.list_descendants() if self._is_input(pid, 0)]
            self._rescan_time = time.monotonic() + _RESCAN_SECONDS
        return any(map(self._is_reading, self._pids))

    def _is_input(self, pid: int, fd: int) -> bool:
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{fd}")
            return any(os.path.samestat(status, each) for each in self._statuses)
        return False

    def _is_reading(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                # For a blocked thread: the system call's number, then its arguments.
                fields = processes.read_process_file(pid, f"task/{thread}/syscall").split()
                if fields[:1] == [str(_READ_SYSCALL)] and self._is_input(pid, int(fields[1], 16)):
                    return True
        return False


def _can_read_input() -> bool:
    return not is_in_background() and read_resume_time() != inf


def _read_input() -> bytes:
    with contextlib.suppress(OSError):  # the terminal has hung up, or nohup has replaced it
        return os.read(0, _CHUNK_BYTES)
    return b""


def _forward_input(write_ends: list[int]) -> None:
    """Copy the input to all pipes, at the pace of the fastest reader. A file holds the backlog."""
    offsets, size, is_at_end = dict.fromkeys(write_ends, 0), 0, False
    try:
        with tempfile.TemporaryFile() as backlog:
            while offsets:
                poller = select.poll()
                if not is_at_end and size in offsets.values() and _can_read_input():
                    poller.register(0, select.POLLIN)
                for fd, offset in offsets.items():
                    poller.register(fd, select.POLLOUT if offset < size or is_at_end else 0)
                for fd, events in poller.poll(1000 * _POLL_SECONDS):
                    if fd == 0:
                        if _can_read_input():
                            is_at_end = not (data := _read_input())
                            backlog.write(data)
                            backlog.flush()
                            size += len(data)
                    elif events & select.POLLERR or (is_at_end and offsets[fd] == size):
                        del offsets[fd]
                        os.close(fd)
                    else:
                        with contextlib.suppress(BlockingIOError, BrokenPipeError):
                            data = os.pread(backlog.fileno(), _CHUNK_BYTES, offsets[fd])
                            offsets[fd] += os.write(fd, data)
                if size and set(offsets.values()) == {size}:
                    offsets, size = dict.fromkeys(offsets, 0), backlog.seek(0)
                    backlog.truncate()
    except OSError as error:  # the end of a pipe would pass for the end of the input
        os.write(2, f"shmemrun: cannot forward the standard input: {error}\n".encode())
        os.kill(os.getpid(), signal.SIGTERM)
