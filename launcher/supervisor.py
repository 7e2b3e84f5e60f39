"""Starting, monitoring and terminating PEs, for shmemrun, run() and the pytest plugin."""

import contextlib
import marshal
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import shmem
from shmem.launcher import reaper
from shmem.launcher.output import Pipes
from shmem.system.errors import ShmemError, format_pes
from shmem.system.linux import create_memfd, open_pidfd, wait_readable
from shmem.system.processes import has_signal_handler, is_stopped_or_exited

STACK_DUMP_SECONDS = 2.0
SHUTDOWN_TIMEOUT_SECONDS = 30.0  # after a signal to the launcher; as torchrun and Kubernetes
_SUSPEND_TIMEOUT_SECONDS = 1.0
# The usual default. It is enough for the reaper, a fork server and each PE of the largest job.
_MIN_DESCRIPTOR_LIMIT = 1024
# No PE starts before the reaper has, so that skips `site` and `runpy`.
_REAPER_PROGRAM = (
    f"import sys; sys.path += sys.argv[1:2]; from {reaper.__name__} import main; main()"
)
_IMPORT_ROOT = os.path.dirname(shmem.__path__[0])


def format_timeout(seconds: float, running_pes: Iterable[int]) -> str:
    pes = format_pes(sorted(running_pes)).partition(" ")[2]
    return f"timed out after {seconds:g} s; PEs still running: {pes}"


class Command(NamedTuple):
    argv: list[str]
    executable: str
    environment: dict[str, str]
    directory: str | None = None
    cpus: Sequence[int] = ()  # none if the PE is not bound


class ForkServerSpec(NamedTuple):
    """A process that imports NumPy, shmem and `modules`, and forks PEs."""

    command: Command
    modules: list[str]
    members: dict[int, Command]


class ProcessExit(NamedTuple):
    """A process's exit. `code` is the negated signal number if a signal killed the process."""

    code: int
    timestamp: float = 0.0

    @property
    def status(self) -> int:
        return self.code if self.code >= 0 else 128 - self.code

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with status {self.code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-self.code, f'signal {-self.code}')}"


class Supervisor:
    """PE processes under one reaper. `close` terminates them and all their descendants."""

    def __init__(self) -> None:
        ensure_descriptor_limit(0)  # before the reaper inherits the limit
        self.pipes = Pipes()
        self.exits: dict[int, ProcessExit] = {}
        self.running: set[int] = set()
        self._new_exits: list[int] = []
        self._socket, reaper_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)  # overrides socket.setdefaulttimeout
        with reaper_socket:
            reaper_socket.setblocking(True)
            arguments = [str(reaper_socket.fileno()), str(os.getpid())]
            self._reaper = subprocess.Popen(
                [sys.executable, "-P", "-S", "-c", _REAPER_PROGRAM, _IMPORT_ROOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[reaper_socket.fileno()],
                start_new_session=True,  # unaffected by a SIGKILL to the owner's group
            )

    def fileno(self) -> int:
        """Return a descriptor that is readable when a PE has exited."""
        return self._socket.fileno()

    def start(
        self, commands: dict[int, Command], stdin: dict[int, int], servers: Iterable[ForkServerSpec]
    ) -> None:
        """Start `commands`, through `servers` where possible. PEs not in `stdin` get no input."""
        unforked = dict(commands)
        for server in servers:
            members = [
                marshal.dumps(tuple[Any, ...](command)) for command in server.members.values()
            ]
            specifications = tuple(server.command), (server.modules, members)
            self._send_request("fork", list(server.members), specifications, stdin)
            unforked = {pe: command for pe, command in unforked.items() if pe not in server.members}
        for pe, command in unforked.items():
            self._send_request("spawn", [pe], [tuple(command)], stdin)

    def _send_request(
        self, request: str, pes: list[int], specifications: Iterable[tuple], stdin: dict[int, int]
    ) -> None:
        ensure_descriptor_limit(len(self.running) + len(pes))
        with contextlib.ExitStack() as stack:
            devnull = stack.enter_context(open(os.devnull, "rb")).fileno()
            try:
                for pe in pes:
                    with contextlib.ExitStack() as write_ends:
                        streams = [stdin.get(pe, devnull)]
                        for write_end in self.pipes.open(pe):
                            write_ends.callback(os.close, write_end)
                            streams.append(write_end)
                        self._send_packet(("streams", pe), streams)
                files = [stack.enter_context(_write_memfd(each)) for each in specifications]
                self._send_packet((request,), [file.fileno() for file in files])
            except ConnectionError as error:
                raise ShmemError(f"cannot start PE {pes[0]}: the PEs' parent has died") from error
        self.running.update(pes)

    def _send_packet(self, message: tuple, fds: list[int]) -> None:
        self._read_exits(0)  # otherwise both sides could block on full socket buffers
        socket.send_fds(self._socket, [marshal.dumps(message)], fds)

    def poll(self, seconds: float = 0) -> list[int]:
        """Return the PEs that exited since the last call, waiting up to `seconds` for one."""
        self._read_exits(0 if self._new_exits else seconds)
        exited_pes, self._new_exits = self._new_exits, []
        return exited_pes

    def _read_exits(self, seconds: float) -> None:
        while self.running and wait_readable([self._socket], seconds):
            seconds = 0
            try:
                packet = self._socket.recv(reaper.PACKET_BYTES)
            except ConnectionError:
                packet = b""
            # Without a packet the reaper was killed, and the kernel kills its children.
            killed_pes = ((pe, -signal.SIGKILL, time.monotonic()) for pe in sorted(self.running))
            for pe, code, timestamp in [marshal.loads(packet)] if packet else killed_pes:
                self.exits[pe] = ProcessExit(code, timestamp)
                self.running.remove(pe)
                self._new_exits.append(pe)

    def send_signal(self, signum: int, whole_tree: bool = True) -> None:
        """Signal the PEs and, if `whole_tree`, their descendants, as a terminal would."""
        with contextlib.suppress(ConnectionError):
            self._socket.send(marshal.dumps(("signal", int(signum), whole_tree)))

    def interrupt(self, signum: int) -> None:
        """Signal all processes, and resume stopped ones so that they handle the signal."""
        self.send_signal(signum)
        self.send_signal(signal.SIGCONT)

    def _list_processes(self) -> list[int]:
        return [pid for pid in reaper.list_descendants_except_trackers() if pid != self._reaper.pid]

    def suspend_processes(self) -> None:
        """Send SIGSTOP and wait for its effect: until then, a PE can read the shell's input."""
        pids, deadline = self._list_processes(), time.monotonic() + _SUSPEND_TIMEOUT_SECONDS
        self.send_signal(signal.SIGSTOP)
        while not all(map(is_stopped_or_exited, pids)) and time.monotonic() < deadline:
            time.sleep(0.005)

    def open_handler_pidfds(self, signum: int) -> list[int]:
        """Return a pidfd for each process of the job that has a handler for `signum`."""
        pids = self._list_processes()
        pidfds = (open_pidfd(pid) for pid in pids if has_signal_handler(pid, signum))
        return [pidfd for pidfd in pidfds if pidfd is not None]

    def abort_with_stack_dumps(self) -> None:
        """Abort the PEs, so that `faulthandler` prints their stacks, even from compiled code."""
        self.interrupt(signal.SIGABRT)

    def close(self) -> None:
        """Terminate all processes and wait for them. `pipes` keeps their unread output."""
        if self._reaper.returncode is not None:
            return
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._reaper.wait() < 0:  # killed before it could clean up
            with contextlib.suppress(ProcessLookupError):
                # Resource trackers ignore SIGTERM, and need time to unlink their resources.
                deadline = time.monotonic() + reaper.TERMINATE_TIMEOUT_SECONDS
                while time.monotonic() < deadline:
                    os.killpg(self._reaper.pid, signal.SIGTERM)
                    time.sleep(0.05)
                os.killpg(self._reaper.pid, signal.SIGKILL)


def _write_memfd(value: tuple) -> BinaryIO:
    file = open(create_memfd("command"), "w+b")  # noqa: SIM115
    marshal.dump(value, file)
    file.seek(0)
    return file


def ensure_descriptor_limit(n_pes: int) -> None:
    limit = max(_MIN_DESCRIPTOR_LIMIT, 6 * n_pes + 256)  # pipes, a channel and bootstrap sockets
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(limit, hard)), hard))
