"""The reports from which the launcher finds the root cause of a failure and prints it once.

The launcher owns a memfd, to which each PE appends lines of JSON. A PE opens it by its path under
/proc, which works even through wrappers that close inherited descriptors.
"""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple
lazy import json
lazy import traceback

from shmem.system.errors import PeerError, ShmemError
from shmem.system.linux import create_memfd
from shmem.system.processes import (
    get_descriptor_path,
    is_memfd,
    list_ancestors,
    list_read_only_files,
)
from shmem.system.user_frames import hide_internal_frames

REPORT_VARIABLE = "SHMEMRUN_REPORT"
MPI_INIT_STAGE, MPI_FINALIZE_STAGE = "MPI_Init", "MPI_Finalize"
_FILE_NAME = "shmemrun-report"


class FailureReport(NamedTuple):
    """An exception that ended a PE's work. `timestamp` is on the shared monotonic clock."""

    pe: int
    timestamp: float
    is_secondary: bool
    summary: str  # one line
    message: str  # the exception's type, text and notes
    stack: str = ""  # the traceback before `message`
    call_site: str = ""

    @property
    def traceback(self) -> str:
        return self.stack + self.message

    @classmethod
    def from_exception(cls, pe: int, error: BaseException) -> FailureReport:
        timestamp = time.monotonic()
        text = "".join(traceback.format_exception(error))
        message = "".join(traceback.format_exception_only(error))
        # A SyntaxError quotes code first.
        summary = next(line for line in message.splitlines() if line[:1] != " ")
        if not text.endswith(message):  # an exception group
            message = text
        stack, call_site = text.removesuffix(message), ""
        if isinstance(error, ShmemError) and (call_site := error.call_site):
            message = message.replace(str(error), error.args[0], 1)
        cause: BaseException | None = error
        while cause and not isinstance(cause, PeerError):
            cause = cause.__context__
        return cls(pe, timestamp, cause is not None, summary, message, stack, call_site)


def report_failure(error: BaseException) -> None:
    """Report `error` to shmemrun, if it started this PE, as the possible cause of an exit."""
    _append_record("failure", lambda pe: FailureReport.from_exception(pe, error))


def clear_failure_report() -> None:
    """Withdraw this PE's report, after it has recovered from the error."""
    _append_record("recovery", lambda pe: [pe])


def report_stage(stage: str) -> None:
    """Report that this PE is about to initialize MPI, and so needs no proxy, or to finalize it."""
    _append_record("stage", lambda pe: [stage])


def replace_default_excepthook() -> None:
    """Leave uncaught exceptions to shmemrun to print, unless the program has a hook of its own."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda kind, error, trace: print_failure(error)


def print_failure(error: BaseException) -> None:
    """Pass `error` to shmemrun to print, or else print it here."""
    hide_internal_frames(error)
    is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
    if is_interactive or not (
        _writes_to_launcher()
        and _append_record("uncaught", lambda pe: FailureReport.from_exception(pe, error))
    ):
        sys.__excepthook__(type(error), error, error.__traceback__)


def _writes_to_launcher() -> bool:
    """Return False in a PE's subprocess, or if the program expects the traceback elsewhere."""
    # The hook of torch.distributed substitutes a StringIO while it calls the previous hook.
    if sys.stderr is not sys.__stderr__ and not isinstance(sys.stderr, io.StringIO):
        return False
    with contextlib.suppress(OSError, ValueError, IndexError):
        launcher_pid = int(os.environ.get(REPORT_VARIABLE, "").split("/")[2])
        ancestors = list_ancestors()
        # The launcher's child is the reaper. Below it, only wrappers such as a shell may be.
        wrappers = ancestors[: ancestors.index(launcher_pid)][:-1]
        if not any(os.path.samefile(f"/proc/{pid}/exe", "/proc/self/exe") for pid in wrappers):
            return os.readlink("/proc/self/fd/2") in list_read_only_files(launcher_pid)
    return False


def _append_record(kind: str, make_fields: Callable[[int], Sequence[object]]) -> bool:
    pe, _, path = os.environ.get(REPORT_VARIABLE, "").partition(":")
    with contextlib.suppress(OSError):
        if is_memfd(path, _FILE_NAME):
            with open(path, "ab", buffering=0) as file:
                file.write(json.dumps([kind, *make_fields(int(pe))]).encode() + b"\n")
                return True
    return False


class ReportFile:
    """The launcher's side of the report file. `update` refreshes the attributes."""

    def __init__(self) -> None:
        self._fd = create_memfd(_FILE_NAME)
        self._bytes_read = 0
        self.latest: dict[int, FailureReport] = {}
        self.uncaught: list[FailureReport] = []  # the launcher must print these
        self.stages: set[str] = set()

    def get_environment(self, pe: int) -> dict[str, str]:
        return {REPORT_VARIABLE: f"{pe}:{get_descriptor_path(self._fd)}"}

    def update(self) -> None:
        unread = os.pread(self._fd, os.fstat(self._fd).st_size, self._bytes_read)
        for line in unread.split(b"\n")[:-1]:
            self._bytes_read += len(line) + 1
            match json.loads(line):
                case ["failure", *fields]:
                    self.latest[fields[0]] = FailureReport(*fields)
                case ["uncaught", *fields]:
                    self.uncaught.append(FailureReport(*fields))
                case ["recovery", pe]:
                    self.latest.pop(pe, None)
                case ["stage", stage]:
                    self.stages.add(stage)
