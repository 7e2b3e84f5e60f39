"""pdb on a PE. Each prompt runs on the launcher's terminal, which `TerminalServer` lends."""

import contextlib
import io
import os
import pdb
import socket
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from shmem.launcher.terminal_server import ADDRESS_VARIABLE, Release

_thread_state = threading.local()


class Loan:
    """One use of the terminal. The launcher gets `release` when it ends."""

    release = Release.RUNNING


@contextlib.contextmanager
def borrow_terminal() -> Iterator[Loan]:
    """Wait until no other PE has the launcher's standard streams, and use them in the block.

    Meanwhile no timeout of the job expires. Without a launcher, the block uses this process's own.
    """
    loan = Loan()
    with contextlib.ExitStack() as stack:
        if not getattr(_thread_state, "has_terminal", False) and (connection := _connect()):
            stack.enter_context(connection)
            _, fds, _, _ = socket.recv_fds(connection, 1, 3)
            if not fds:  # the user has quit the debugger on another PE
                sys.exit(1)
            stack.callback(lambda: connection.send(loan.release.value))
            stack.enter_context(_replace_standard_streams(fds))
            _thread_state.has_terminal = True
            stack.callback(delattr, _thread_state, "has_terminal")
        yield loan


def _connect() -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(True)  # overrides socket.setdefaulttimeout
    if connection.connect_ex("\0" + os.environ.get(ADDRESS_VARIABLE, "")):
        connection.close()
        return None
    return connection


@cache
def _open_unbuffered_stdin() -> io.TextIOWrapper:
    """Return a stream that reads no further than one line, so piped commands reach the next PE."""
    stream = io.TextIOWrapper(io.FileIO(0, closefd=False), errors="replace", newline="\n")
    stream._CHUNK_SIZE = 1  # type: ignore[attr-defined]
    return stream


@contextlib.contextmanager
def _replace_standard_streams(fds: list[int]) -> Iterator[None]:
    def swap_descriptors() -> None:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            stream.flush()
        for standard_fd, fd in enumerate(fds):
            fds[standard_fd] = os.dup(standard_fd)
            os.dup2(fd, standard_fd)
            os.close(fd)

    streams = sys.stdin, sys.stdout, sys.stderr
    swap_descriptors()
    sys.stdin, sys.stdout, sys.stderr = _open_unbuffered_stdin(), sys.__stdout__, sys.__stderr__
    try:
        yield
    finally:
        sys.stdin, sys.stdout, sys.stderr = streams
        swap_descriptors()
        for fd in fds:
            os.close(fd)


class Debugger(pdb.Pdb):
    """Holds the terminal only at a prompt, so a step that waits for another PE cannot deadlock."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with borrow_terminal() as loan:  # pdb tests the streams for colors and line editing
            loan.release = Release.STEPPING
            super().__init__(*arguments, **options)
        self.nosigint = True  # after `continue`, Ctrl-C ends the job
        self.prompt = f"[PE {os.environ.get('RANK', 0)}] {self.prompt}"
        if line_editor := getattr(self, "pyrepl_input", None):
            line_editor.prompt = self.prompt

    def interaction(self, frame: Any, traceback: Any) -> None:
        with borrow_terminal() as loan:
            loan.release = Release.QUIT  # in the inline mode, `quit` raises SystemExit
            super().interaction(frame, traceback)
            if not self.quitting:
                is_stepping = frame is not None and self.stoplineno != -1
                loan.release = Release.STEPPING if is_stepping else Release.RUNNING


@cache
def _get_debugger() -> Debugger:
    return Debugger(mode="inline", backend="monitoring", colorize=True)


def set_trace(*, header: str | None = None, commands: list[str] | None = None) -> None:
    """The hook of `breakpoint()`. It takes the arguments of `pdb.set_trace`."""
    if header is not None:
        print(header, flush=True)
    _get_debugger().set_trace(sys._getframe(1), commands=commands)
