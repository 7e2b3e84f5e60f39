"""The wrapper that mpiexec starts for each PE: `mpi_wrapper PE LOCAL_PE_COUNT COMMAND...`.

It runs on the PE's host, so it can bind the PE and compute its share of the cores. It remains the
PE's parent, because mpiexec may not detect a process that exits before MPI_Init.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmem.bootstrap import mpi4py_alias
from shmem.bootstrap.environment import is_multi_host_launch
from shmem.launcher.binding import Binding, count_threads, describe_binding
from shmem.launcher.reaper import list_descendants_except_trackers, send_signal
from shmem.launcher.rendezvous import add_default_variables, count_usable_cores
from shmem.launcher.supervisor import SHUTDOWN_TIMEOUT_SECONDS, ProcessExit
from shmem.system import linux
from shmem.system.errors import BootstrapError
from shmem.system.failure_report import MPI_FINALIZE_STAGE, MPI_INIT_STAGE, ReportFile

_DISCONNECT_TIMEOUT_SECONDS = 0.5
# An abort discards output that mpiexec has not forwarded, possibly that of the root cause's
# wrapper: MPICH can crash in a send to a dead process.
_OUTPUT_FLUSH_SECONDS = 0.5
_MAX_TIMER_SECONDS = 1e9
OPTIONS_VARIABLE = "SHMEMRUN_WRAPPER_OPTIONS"


class WrapperOptions(NamedTuple):
    binding: Sequence[Any] = ()  # the fields of a `Binding`
    reports_binding: bool = False
    shutdown_timeout: float = SHUTDOWN_TIMEOUT_SECONDS


def main(pe: str, local_pe_count: str, *command: str) -> int:
    options = WrapperOptions(*json.loads(os.environ.pop(OPTIONS_VARIABLE, "[]")))
    local_pe = int(os.environ.get("LOCAL_RANK", 0))
    try:
        assignment = Binding(*options.binding).assign_cpus(int(local_pe_count))
        has_alias = mpi4py_alias.read_setting(os.environ)
    except ValueError as error:
        return _abort_job(pe, f"cannot start: {error}", 2)
    cpus, reports = assignment[local_pe], ReportFile()
    if options.reports_binding:
        _print_message(pe, f"is {describe_binding(cpus)}")
    thread_count = count_threads(assignment, local_pe, count_usable_cores())
    environment = add_default_variables(os.environ, thread_count) | reports.get_environment(int(pe))
    if has_alias:
        n_pes = int(environment["WORLD_SIZE"])
        environment |= mpi4py_alias.make_variables(environment, int(pe), n_pes)
    if cpus:
        os.sched_setaffinity(0, cpus)

    def start_shutdown_timer(*_: object) -> None:
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, min(options.shutdown_timeout, _MAX_TIMER_SECONDS))

    # mpiexec sends these four to the whole process group.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, start_shutdown_timer)
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, lambda *_: None)
    # Under Open MPI, shmemrun sends SIGURG for SIGTERM. The wrapper is the group leader there.
    signal.signal(signal.SIGURG, lambda *_: os.killpg(os.getpid(), signal.SIGTERM))
    signal.signal(
        signal.SIGALRM, lambda *_: send_signal(list_descendants_except_trackers(), signal.SIGKILL)
    )
    try:
        code = subprocess.call(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: linux.set_parent_death_signal(signal.SIGKILL),
        )
    except OSError as error:  # shmemrun has checked the program only on its own host
        status = 127 if isinstance(error, FileNotFoundError) else 126
        return _abort_job(pe, f"cannot start {command[0]}: {error.strerror}", status)
    reports.update()
    process_exit = ProcessExit(code)
    reason, status = str(process_exit), process_exit.status
    if not status and MPI_INIT_STAGE in reports.stages:
        if MPI_FINALIZE_STAGE not in reports.stages:
            reason, status = f"{reason} before MPI_Finalize: avoid os._exit", 1
    elif not status and is_multi_host_launch() and not _is_pmi_disconnected():
        from shmem.internode.bootstrap import join_as_proxy

        try:
            join_as_proxy(f"PE {pe} {reason}, so the job cannot start")
        except BootstrapError as error:
            reason, status = f"cannot reach the other PEs: {error}", 1
    return _abort_job(pe, reason, status) if status else 0


def _print_message(pe: str, text: str) -> None:
    sys.stderr.write(f"shmemrun: PE {pe} on {os.uname().nodename} {text}\n")


def _abort_job(pe: str, reason: str, status: int) -> int:
    """Abort through PMI, as MPICH's mpiexec requires. Open MPI's uses the returned `status`."""
    _print_message(pe, reason)
    time.sleep(_OUTPUT_FLUSH_SECONDS)
    if "PMI_FD" in os.environ:
        with contextlib.suppress(OSError):
            os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={status}\n".encode())
    return status


def _is_pmi_disconnected() -> bool:
    """Return whether the PMI socket is closed, as it is after a program's own MPI_Finalize."""
    sockets = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
    return bool(sockets and linux.wait_readable(sockets, _DISCONNECT_TIMEOUT_SECONDS))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
