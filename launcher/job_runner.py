"""A job of shmemrun on one host, from the start of its PEs to the exit status."""

import argparse
import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

from shmem.bootstrap import mpi4py_alias
from shmem.launcher import forkserver, root_cause
from shmem.launcher.binding import count_threads, describe_binding
from shmem.launcher.console import Console
from shmem.launcher.forkserver.eligibility import imports_mpi4py
from shmem.launcher.programs import LaunchError, expand_placeholders, resolve_command
from shmem.launcher.rendezvous import Rendezvous, add_default_variables, count_usable_cores
from shmem.launcher.startup import add_startup_hook
from shmem.launcher.supervisor import (
    SHUTDOWN_TIMEOUT_SECONDS,
    STACK_DUMP_SECONDS,
    Command,
    Supervisor,
    format_timeout,
)
from shmem.launcher.terminal import StandardInput, is_in_background
from shmem.launcher.terminal_server import TerminalServer
from shmem.system import linux
from shmem.system.debug_pause import has_expired, read_resume_time
from shmem.system.failure_report import FailureReport, ReportFile
lazy from shmem.launcher import failure_summary
lazy from shmem.launcher.trace import Trace

TIMEOUT_STATUS = 124  # as timeout(1)
_POLL_SECONDS = 0.05
_FAILURE_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_OUTPUT_TIMEOUT_SECONDS = 2.0
# An uncaught exception is printed after this long, even if threads or handlers keep its PE alive.
_REPORT_DELAY_SECONDS = 3.0


class JobResult(NamedTuple):
    """The launcher's exit status and final message."""

    status: int
    message: str = ""
    root_cause_pe: int | None = None  # the PE whose traceback or stderr tail follows `message`


class JobRunner:
    def __init__(
        self,
        job: argparse.Namespace,
        n_pes: int,
        supervisor: Supervisor,
        stack: contextlib.ExitStack,
    ) -> None:
        self.job = job
        self.n_pes = n_pes
        self.termination_signals: list[int] = []
        self.signals_to_forward: list[int] = []
        self.supervisor = supervisor
        self.rendezvous = Rendezvous(n_pes, job.ipport, is_deferred=True)
        stack.callback(self.rendezvous.close)
        self.console = Console(self.supervisor.pipes, n_pes, job.tag_output, job.log_dir)
        self.terminal = stack.enter_context(contextlib.closing(TerminalServer(self.flush_output)))
        self.stdin = StandardInput(job.stdin, n_pes)
        self.reports = ReportFile()
        self.printed_report_count = 0
        self.trace = None if job.trace is None else Trace(job.trace)
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        for signum in (signal.SIGINT, signal.SIGTERM, *hangup):
            signal.signal(signum, self.handle_termination_signal)
        for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP):
            signal.signal(signum, lambda signum, _: self.signals_to_forward.append(signum))

    def handle_termination_signal(self, signum: int, _: object) -> None:
        if signum == signal.SIGINT and (pid := self.terminal.borrower_pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signum)  # Ctrl-C at a debugger prompt only cancels the command
        else:
            self.termination_signals.append(signum)

    def flush_output(self) -> contextlib.nullcontext[None]:
        self.console.flush()
        return contextlib.nullcontext()

    def make_commands(self, programs: list[argparse.Namespace]) -> dict[int, Command]:
        try:
            assignment = programs[0].binding.assign_cpus(self.n_pes)
        except ValueError as error:
            raise LaunchError(str(error), 2) from None
        job_variables = {**os.environ, **self.terminal.environment}
        if self.trace:
            job_variables |= self.trace.environment
        address, core_count = str(self.rendezvous.address), count_usable_cores()
        commands = {}
        for pe, program in enumerate(programs):
            environment = job_variables | self.rendezvous.make_environment(pe)
            environment |= self.reports.get_environment(pe) | program.variables
            if program.wdir is not None:
                environment["PWD"] = program.wdir
            thread_count = count_threads(assignment, pe, core_count)
            environment = add_default_variables(environment, thread_count)
            argv = expand_placeholders(program.command, pe, self.n_pes, address)
            argv, executable = resolve_command(argv, program.wdir, environment.get("PATH"))
            commands[pe] = Command(argv, executable, environment, program.wdir, assignment[pe])
            if self.job.report_bindings:
                self.console.print_message(f"PE {pe} is {describe_binding(assignment[pe])}")
        return commands

    def apply_mpi4py_alias(self, commands: dict[int, Command]) -> None:
        """Turn the alias on where it is set, and where mpi4py would form jobs of one rank each."""
        settings = [mpi4py_alias.read_setting(each.environment) for each in commands.values()]
        undecided = (commands[pe] for pe, setting in enumerate(settings) if setting is None)
        distinct = {(each.directory, *each.argv[:4]): each for each in undecided}.values()
        if importer := self.n_pes > 1 and next(filter(None, map(imports_mpi4py, distinct)), ""):
            self.console.print_message(
                f"{importer} imports mpi4py, so it runs with --mpi4py ({mpi4py_alias.VARIABLE}=0 "
                f"runs it on the installed mpi4py, as {self.n_pes} separate jobs of one rank)"
            )
        for (pe, command), setting in zip(commands.items(), settings, strict=True):
            if setting or (importer and setting is None):
                environment = command.environment
                environment |= mpi4py_alias.make_variables(environment, pe, self.n_pes)

    def run(self, programs: list[argparse.Namespace]) -> int:
        commands = self.make_commands(programs)
        self.apply_mpi4py_alias(commands)
        servers = [] if self.job.no_fork else list(forkserver.plan_program_servers(commands))
        commands = {pe: add_startup_hook(command) for pe, command in commands.items()}
        self.supervisor.start(commands, self.stdin.fds, servers)
        self.stdin.start_forwarding()
        self.rendezvous.start_coordinator()
        result = self.wait_for_result()
        self.supervisor.close()
        self.terminal.poll(can_lend=False)  # restores the modes that a killed debugger has left

        # Writing the remaining output can block indefinitely, so signals now end the launcher.
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGTSTP):
            signal.signal(signum, signal.SIG_DFL)
        if self.trace:
            for warning in self.trace.write(self.n_pes):
                self.console.print_message(warning)
        if self.termination_signals:
            signal.signal(signal.SIGALRM, lambda *_: os._exit(result.status))
            signal.setitimer(signal.ITIMER_REAL, _OUTPUT_TIMEOUT_SECONDS)
        self.console.finish()
        if result.status == 0 and self.console.error is not None:
            result = _make_output_error_result(self.console.error)
        self.print_result(result)
        return result.status

    def collect_exits(self, seconds: float) -> None:
        for pe in self.supervisor.poll(seconds):
            self.rendezvous.coordinator.notify_pe_exit(pe, str(self.supervisor.exits[pe]))

    def wait_for_result(self) -> JobResult:
        """Wait for the PEs to exit. Terminate them after a failure, a signal or the timeout."""
        deadline = time.monotonic() + self.job.timeout
        while self.supervisor.running:
            self.terminal.poll(can_lend=not is_in_background())
            if time.monotonic() >= (failure_deadline := self.get_failure_deadline()):
                break
            self.forward_signals()
            if self.termination_signals:
                signum = self.termination_signals[0]
                self.stop(signum, SHUTDOWN_TIMEOUT_SECONDS)
                return JobResult(128 + signum, f"ended the job on {signal.Signals(signum).name}")
            if self.console.error is not None:
                self.stop(signal.SIGTERM)
                return _make_output_error_result(self.console.error)
            if failure_deadline == math.inf:
                if has_expired(deadline, self.job.timeout):
                    return self.handle_timeout()
                self.print_overdue_reports()
            self.collect_exits(_POLL_SECONDS)
        result = self.make_result()
        self.stop(signal.SIGTERM)
        return result

    def forward_signals(self) -> None:
        while self.signals_to_forward:
            if (signum := self.signals_to_forward.pop(0)) == signal.SIGTSTP:
                self.suspend_job(signal.SIGSTOP)
            else:
                self.supervisor.send_signal(signum, whole_tree=False)
        if self.needs_foreground():
            self.suspend_job(signal.SIGTTIN)

    def needs_foreground(self) -> bool:
        if self.termination_signals:
            return False
        is_debugging = self.terminal.is_requested
        return self.stdin.has_background_reader() or (is_debugging and is_in_background())

    def suspend_job(self, signum: int) -> None:
        """Stop the PEs, and stop this process with `signum` until it gets SIGCONT."""
        self.supervisor.suspend_processes()
        signal.raise_signal(signum)
        # After `bg`, a PE that was reading the terminal must not resume its read.
        while self.needs_foreground():
            time.sleep(_POLL_SECONDS)  # SIGTTIN does not stop an orphaned process group
            if self.needs_foreground():
                signal.raise_signal(signal.SIGTTIN)
        self.supervisor.send_signal(signal.SIGCONT)

    def stop(self, signum: int, default_timeout: float = _FAILURE_SHUTDOWN_TIMEOUT_SECONDS) -> None:
        if self.supervisor.running:
            # A wrapper script exits at once, while the program that it started runs its handler.
            pidfds = self.supervisor.open_handler_pidfds(signum)
            self.supervisor.interrupt(signum)
            self.wait_for_exits(self.job.shutdown_timeout or default_timeout, pidfds)
            for pidfd in pidfds:
                os.close(pidfd)

    def wait_for_exits(self, seconds: float, pidfds: Iterable[int] = ()) -> None:
        """Wait up to `seconds` for the PEs and `pidfds` to exit, or until a further signal."""
        deadline, signal_count = time.monotonic() + seconds, len(self.termination_signals)
        pending = set(pidfds)
        while (self.supervisor.running or pending) and time.monotonic() < deadline:
            if len(self.termination_signals) > signal_count:
                return
            self.forward_signals()
            pending -= linux.wait_readable(pending, 0 if self.supervisor.running else _POLL_SECONDS)
            self.collect_exits(_POLL_SECONDS)

    def handle_timeout(self) -> JobResult:
        message = format_timeout(self.job.timeout, self.supervisor.running)
        self.console.hold_stack_dumps()
        self.supervisor.abort_with_stack_dumps()
        self.wait_for_exits(STACK_DUMP_SECONDS)
        return JobResult(TIMEOUT_STATUS, message)

    def find_root_cause(self) -> FailureReport:
        """Select among the PEs that exited with an error, or reported one and still run."""
        exits = self.supervisor.exits
        reports = {pe: root_cause.make_report(pe, exits[pe].timestamp, "") for pe in exits}
        self.reports.update()
        reports |= {report.pe: report for report in self.reports.uncaught if report.pe in exits}
        reports |= self.reports.latest
        failures = (report for pe, report in reports.items() if pe not in exits or exits[pe].code)
        return min(failures, key=root_cause.get_sort_key)

    def get_failure_deadline(self) -> float:
        """Return when to stop waiting for the remaining PEs: after a failure, outside pdb."""
        exit_times = [exit.timestamp for exit in self.supervisor.exits.values() if exit.code]
        if not exit_times:
            return math.inf
        start_time = max(min(exit_times), read_resume_time())
        return root_cause.get_deadline(self.find_root_cause(), start_time)

    def make_result(self) -> JobResult:
        exits = self.supervisor.exits
        if not any(exit.code for exit in exits.values()):
            return JobResult(0)
        pe = self.find_root_cause().pe
        if pe not in exits:
            return JobResult(1, f"the job failed because PE {pe} raised an exception", pe)
        return JobResult(exits[pe].status, f"the job failed because PE {pe} {exits[pe]}", pe)

    def take_reports(self) -> list[FailureReport]:
        """Return the uncaught exceptions that are not printed yet, and add them to the logs."""
        self.reports.update()
        reports = self.reports.uncaught[self.printed_report_count :]
        self.printed_report_count += len(reports)
        for report in reports:
            self.console.log_stderr(report.pe, report.traceback)
        return reports

    def print_overdue_reports(self) -> None:
        self.reports.update()
        unprinted = self.reports.uncaught[self.printed_report_count :]
        if unprinted and time.monotonic() > unprinted[0].timestamp + _REPORT_DELAY_SECONDS:
            self.console.post_text(failure_summary.format_failures(self.take_reports()))

    def print_result(self, result: JobResult) -> None:
        """Print the uncaught exceptions and the message, with the root cause last."""
        reports, message, pe = self.take_reports(), result.message, result.root_cause_pe
        by_pe = self.reports.latest | {report.pe: report for report in self.reports.uncaught}
        if pe is not None and (cause := by_pe.get(pe)):
            causes = {cause, *(each for each in reports if each.is_secondary == cause.is_secondary)}
            reports = [report for report in reports if report not in causes]
            message += f":\n{failure_summary.format_failures(causes)}"
        elif pe is not None and (tail := self.console.get_stderr_tail(pe)):
            message += f". The end of its stderr:\n{tail}"
        if reports:
            self.console.print_text(failure_summary.format_failures(reports, pe is not None))
        if self.console.stack_dumps:
            self.console.print_text(failure_summary.format_stack_dumps(self.console.stack_dumps))
        if message:
            self.console.print_message(message)


def _make_output_error_result(error: OSError) -> JobResult:
    if isinstance(error, BrokenPipeError):  # no message, as is conventional before `| head`
        return JobResult(128 + signal.SIGPIPE)
    return JobResult(1, f"cannot write the job's output: {error}")
