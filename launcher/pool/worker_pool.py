"""Worker processes that run one function at a time, as the PEs of a fresh job."""

import contextlib
import math
import os
import pickle
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from shmem.bootstrap import mpi4py_alias
from shmem.launcher import forkserver, root_cause
from shmem.launcher.output import STDERR
from shmem.launcher.pool import coverage_data, serialization
from shmem.launcher.pool.worker import Reply, Task
from shmem.launcher.rendezvous import Rendezvous, add_default_variables
from shmem.launcher.sinks import CaptureSink, Sink
from shmem.launcher.supervisor import (
    STACK_DUMP_SECONDS,
    Command,
    Supervisor,
    ensure_descriptor_limit,
    format_timeout,
)
from shmem.launcher.terminal_server import TerminalServer
from shmem.system.debug_pause import read_resume_time
from shmem.system.errors import PeerError, ShmemError, WaitTimeoutError
from shmem.system.failure_report import REPORT_VARIABLE, FailureReport
from shmem.system.linux import wait_readable
lazy from shmem.launcher.failure_summary import format_stack_dumps

_POLL_SECONDS = 0.1
_WORKER_PROGRAM = "from shmem.launcher.pool.worker import main; main()"
# In a stack dump: the frames of that program and of pytest.
_RUNNER_FRAME = re.compile(r'  File "(<string>", line 1 in <module>|.*/(_pytest|pluggy)/.*)\n')


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a PE: its remote traceback, as text."""


@dataclass
class Failure:
    report: FailureReport
    error: BaseException
    description: Any = None

    @classmethod
    def from_supervisor(cls, pe: int, timestamp: float, error: ShmemError) -> Failure:
        return cls(root_cause.make_report(pe, timestamp, str(error)), error)


@dataclass
class CallResult:
    """The result of one call. Unless there are `failures`, `values` has every PE's result."""

    values: dict[int, bytes] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)  # the root cause first
    reusable: bool = True  # whether the pool can run another call
    has_quit_debugger: bool = False

    def add_failure(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.failures.sort(key=lambda failure: root_cause.get_sort_key(failure.report))

    def get_failure_deadline(self) -> float:
        """Return when to stop waiting for the remaining PEs: never, unless a PE has failed."""
        if not self.failures:
            return math.inf
        report = self.failures[0].report
        return root_cause.get_deadline(report, max(report.timestamp, read_resume_time()))


def _rebuild_exception(reply: Reply, report: FailureReport) -> BaseException:
    """Return the exception in `reply`, or a `ShmemError` if it cannot be raised in the caller."""
    try:
        error = pickle.loads(reply.value)
    except Exception:
        error = None
    if not isinstance(error, Exception):  # SystemExit, for example, must not end the caller
        error = ShmemError(f"PE {report.pe} raised {report.summary}")
    error.__cause__ = RemoteTraceback(f"on PE {report.pe}\n{report.traceback.rstrip()}")
    return error


class WorkerPool:
    """Worker processes, started on demand. A call on n PEs uses the first n workers.

    If `preloaded` lists modules, eligible workers are forked from a server that imports them.
    """

    def __init__(self, thread_count: int, variables: dict[str, str], preloaded: list[str]) -> None:
        self._preloaded = preloaded
        self._thread_count = thread_count
        self._variables = variables
        self._supervisor = Supervisor()
        self._channels: list[socket.socket] = []

    def is_healthy(self) -> bool:
        self._supervisor.poll()
        return not self._supervisor.exits

    def call(
        self,
        function: Callable[..., object],
        args: tuple,
        n_pes: int,
        timeout: float,
        sink: Sink,
        describe: Callable[[BaseException], object] | None = None,
        suspend_capture: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> CallResult:
        """Run `function(*args)` on each PE, and `describe(error)` on each PE where it raises.

        The context of `suspend_capture` encloses each debugger prompt.
        """

        def prepare_terminal() -> AbstractContextManager[None]:
            self._forward_output(sink, everything=True)
            return suspend_capture()

        def get_deadline() -> float:
            return max(deadline, read_resume_time() + timeout)

        deadline = time.monotonic() + timeout
        call = serialization.dumps((function, args, describe))
        environment = add_default_variables({**os.environ, **self._variables}, self._thread_count)
        environment.pop(REPORT_VARIABLE, None)  # the caller may itself be a PE of shmemrun
        self._start_workers(n_pes, environment)
        coverage_configuration = coverage_data.get_configuration()
        with (
            contextlib.closing(Rendezvous(n_pes)) as rendezvous,
            contextlib.closing(TerminalServer(prepare_terminal)) as terminal,
        ):
            environment |= terminal.environment
            for pe, channel in enumerate(self._channels[:n_pes]):
                pe_environment = environment | rendezvous.make_environment(pe)
                if mpi4py_alias.read_setting(environment):
                    pe_environment |= mpi4py_alias.make_variables(environment, pe, n_pes)
                task = Task(call, pe_environment, os.getcwd(), sys.path, coverage_configuration)
                self._send_task(channel, task, deadline, sink)
            result, pending_pes = self._collect_replies(
                n_pes, rendezvous, terminal, get_deadline, sink
            )
            result.has_quit_debugger = terminal.has_quit
            if pending_pes and not result.failures:
                result.add_failure(self._handle_timeout(pending_pes, timeout, sink))
        self._forward_output(sink, everything=True)
        return result

    def _start_workers(self, n_pes: int, environment: dict[str, str]) -> None:
        """Grow the pool to `n_pes` workers. Each receives its channel as its stdin."""
        environment = environment.copy()
        for name in coverage_data.STARTUP_VARIABLES:
            environment.pop(name, None)
        command = Command(
            [sys.executable, "-P", "-c", _WORKER_PROGRAM], sys.executable, environment
        )
        commands = dict.fromkeys(range(len(self._channels), n_pes), command)
        ensure_descriptor_limit(n_pes)
        with contextlib.ExitStack() as stack:
            inputs = {}
            for pe in commands:
                channel, worker_channel = socket.socketpair()
                self._channels.append(channel)
                inputs[pe] = stack.enter_context(worker_channel).fileno()
            servers = forkserver.plan_worker_servers(commands, self._preloaded)
            self._supervisor.start(commands, inputs, servers)

    def _send_task(self, channel: socket.socket, task: Task, deadline: float, sink: Sink) -> None:
        """Send `task`, forwarding output meanwhile: a worker may be blocked on a full pipe."""
        remaining = memoryview(pickle.dumps(task))
        channel.settimeout(_POLL_SECONDS)
        with contextlib.suppress(ConnectionError):  # shows as no reply
            while remaining and time.monotonic() < deadline:
                try:
                    remaining = remaining[channel.send(remaining) :]
                except TimeoutError:
                    self._forward_output(sink)

    def _collect_replies(
        self,
        n_pes: int,
        rendezvous: Rendezvous,
        terminal: TerminalServer,
        get_deadline: Callable[[], float],
        sink: Sink,
    ) -> tuple[CallResult, list[int]]:
        """Return the result and the PEs that sent no reply before the deadline."""
        supervisor, result = self._supervisor, CallResult()
        pending = set(range(n_pes))
        open_channels = dict(enumerate(self._channels[:n_pes]))
        while pending and time.monotonic() < min(get_deadline(), result.get_failure_deadline()):
            try:
                wait_readable(
                    [supervisor, supervisor.pipes, *open_channels.values()], _POLL_SECONDS
                )
            except KeyboardInterrupt:
                if (pid := terminal.borrower_pid) is None:
                    raise
                os.kill(pid, signal.SIGINT)  # Ctrl-C at a prompt cancels only the command
            terminal.poll()
            supervisor.poll()  # before the channels: a PE may reply and then die
            ready = wait_readable(open_channels.values(), 0)
            for pe in [pe for pe, channel in open_channels.items() if channel.fileno() in ready]:
                if (reply := _receive_reply(open_channels.pop(pe), get_deadline())) is None:
                    continue
                pending.remove(pe)
                result.reusable &= reply.reusable
                coverage_data.merge_data(reply.coverage or {})
                if (report := reply.report) is None:
                    result.values[pe] = reply.value
                else:
                    remote_error = _rebuild_exception(reply, report)
                    result.add_failure(Failure(report, remote_error, reply.description))
                exit_reason = "returned" if report is None else "raised an exception"
                rendezvous.coordinator.notify_pe_exit(pe, exit_reason)
            for pe in pending & supervisor.exits.keys():
                pending.remove(pe)
                open_channels.pop(pe, None)
                exit = supervisor.exits[pe]
                error = PeerError(f"PE {pe} {exit} before it returned")
                result.add_failure(Failure.from_supervisor(pe, exit.timestamp, error))
                rendezvous.coordinator.notify_pe_exit(pe, str(exit))
            self._forward_output(sink)
        terminal.poll(can_lend=False)
        result.reusable &= not pending and not supervisor.exits
        return result, sorted(pending)

    def _handle_timeout(self, pending_pes: list[int], timeout: float, sink: Sink) -> Failure:
        self._forward_output(sink)
        self._supervisor.abort_with_stack_dumps()
        self._wait_for_exits(STACK_DUMP_SECONDS, stacks := CaptureSink())
        dumps = {pe: _RUNNER_FRAME.sub("", stacks.get_text(pe, STDERR)) for pe in pending_pes}
        message = f"{format_timeout(timeout, pending_pes)}\n{format_stack_dumps(dumps)}".rstrip()
        return Failure.from_supervisor(pending_pes[0], time.monotonic(), WaitTimeoutError(message))

    def _forward_output(self, sink: Sink, everything: bool = False) -> None:
        for pe, stream, data in self._supervisor.pipes.read():
            sink.add(pe, stream, data)
        sink.flush(everything)

    def _wait_for_exits(self, seconds: float, sink: Sink) -> None:
        supervisor, deadline = self._supervisor, time.monotonic() + seconds
        while supervisor.running and time.monotonic() < deadline:
            wait_readable([supervisor, supervisor.pipes], _POLL_SECONDS)
            supervisor.poll()
            self._forward_output(sink)

    def close(self, sink: Sink, exit_timeout: float = 0) -> None:
        """Terminate the workers, after waiting up to `exit_timeout` seconds for a normal exit."""
        with contextlib.closing(self._supervisor.pipes):
            try:
                for channel in self._channels:
                    with channel:
                        channel.shutdown(socket.SHUT_RDWR)
                self._wait_for_exits(exit_timeout, sink)
            finally:
                self._supervisor.close()
            self._forward_output(sink, everything=True)


def _receive_reply(channel: socket.socket, deadline: float) -> Reply | None:
    seconds = max(deadline - time.monotonic(), _POLL_SECONDS)
    channel.settimeout(seconds if seconds < 1e9 else None)  # a PE may stop within a message
    try:
        with channel.makefile("rb") as replies:
            return pickle.load(replies)
    except EOFError, pickle.UnpicklingError, ConnectionError, TimeoutError:
        return None
