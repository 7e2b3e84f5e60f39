"""Lending the launcher's standard streams to one PE at a time, for a debugger prompt.

A PE connects to a Unix socket. In its turn it receives descriptors 0 to 2, and it returns them by
sending a `Release` or by exiting.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
lazy import termios

from shmem.system.debug_pause import PauseFile
from shmem.system.linux import wait_readable
from shmem.system.settings import MAX_PES

ADDRESS_VARIABLE = "SHMEMRUN_TERMINAL"
# A PE that steps keeps its turn for this long. After that it may be waiting for another PE.
_STEP_SECONDS = 1.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Release(Enum):
    RUNNING = b"r"
    STEPPING = b"s"
    QUIT = b"q"


class TerminalServer:
    """Call `poll` periodically. The context of `prepare_terminal()` encloses each loan."""

    def __init__(self, prepare_terminal: Callable[[], AbstractContextManager[object]]) -> None:
        self._prepare_terminal = prepare_terminal
        self._pause = PauseFile()
        name = f"shmemrun-terminal-{os.urandom(16).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen(MAX_PES)
        self.environment = {ADDRESS_VARIABLE: name, **self._pause.environment}
        if not os.environ.get("PYTHONBREAKPOINT"):
            self.environment["PYTHONBREAKPOINT"] = "shmem.launcher.debugger.set_trace"
        self._clients: dict[socket.socket, int] = {}  # with their pids, in order of arrival
        self._borrower: socket.socket | None = None
        self._loan = contextlib.ExitStack()
        self._stepping_pid, self._step_deadline = 0, 0.0
        self.has_quit = False  # once it is set, a PE that asks for the terminal exits instead

    @property
    def is_requested(self) -> bool:
        """Whether a PE has the terminal or waits for it."""
        return bool(self._clients)

    @property
    def borrower_pid(self) -> int | None:
        borrower = self._borrower  # a signal handler may read this during `poll`
        return self._clients.get(borrower) if borrower else None

    def poll(self, can_lend: bool = True) -> None:
        while wait_readable([self._listener], 0):
            self._accept_client()
        ready = wait_readable(self._clients, 0)
        for client in list(self._clients):
            if client.fileno() in ready or self.has_quit:
                self._remove_client(client)
        self._pause.set_paused(self.is_requested)
        if can_lend and not self._borrower:
            is_reserved = time.monotonic() < self._step_deadline
            for client, pid in self._clients.items():
                if pid == self._stepping_pid or not is_reserved:
                    self._lend_terminal(client)
                    break

    def _accept_client(self) -> None:
        client, _ = self._listener.accept()
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        if uid == os.geteuid():
            self._clients[client] = pid
        else:
            client.close()

    def _lend_terminal(self, client: socket.socket) -> None:
        self._borrower = client
        self._loan.enter_context(self._prepare_terminal())
        if os.isatty(0):  # a PE that is killed at its prompt leaves the terminal in raw mode
            self._loan.callback(_restore_terminal_modes, termios.tcgetattr(0))
        with contextlib.suppress(ConnectionError):
            socket.send_fds(client, [b"\0"], [0, 1, 2])

    def _remove_client(self, client: socket.socket) -> None:
        pid, release = self._clients.pop(client), b""
        with client, contextlib.suppress(OSError):
            client.setblocking(False)
            release = client.recv(1)
        if client is self._borrower:
            self._borrower = None
            self._loan.close()
            self.has_quit |= release == Release.QUIT.value
            step_seconds = _STEP_SECONDS if release == Release.STEPPING.value else 0
            self._stepping_pid, self._step_deadline = pid, time.monotonic() + step_seconds

    def close(self) -> None:
        for client in list(self._clients):
            self._remove_client(client)
        self._listener.close()
        self._pause.close()


def _restore_terminal_modes(modes: list) -> None:
    with contextlib.suppress(termios.error):
        if termios.tcgetattr(0) != modes:
            termios.tcsetattr(0, termios.TCSANOW, modes)
