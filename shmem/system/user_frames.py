"""The boundary between the user's stack frames and shmem's, for error messages."""

import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import NamedTuple

from shmem.system.errors import ShmemError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# In a checkout, launcher/ is beside the package.
_LAUNCHER = os.path.join(os.path.dirname(_PACKAGE), "launcher", "")
_IS_CHECKOUT = os.path.isfile(os.path.join(os.path.dirname(_PACKAGE), "pyproject.toml"))
_INTERNAL_PREFIXES = (os.path.join(_PACKAGE, ""), *[_LAUNCHER] * _IS_CHECKOUT)
_MPI_PREFIX = os.path.join(_PACKAGE, "mpi4py", "")
_DECORATORS = [
    os.path.join(_PACKAGE, "scheduling", name) for name in ("call_scope.py", "frameless.py")
]
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_WAITING_PREFIXES = tuple(
    os.path.join(_STANDARD_LIBRARY, name)
    for name in ("threading.py", "queue.py", "contextlib.py", "concurrent/", "multiprocessing/")
)
# shmem never raises these on purpose, so their frames are needed for a bug report.
_INTERNAL_ERRORS = (AssertionError, NameError)


class Frame(NamedTuple):
    filename: str
    line_number: int
    function: str


class CallSite(NamedTuple):
    """The user's innermost source line, and the function of shmem that it called."""

    location: str = ""  # empty in a thread that runs none of the user's code
    function: str = ""
    is_mpi_call: bool = False

    def __str__(self) -> str:
        return self.describe(self.function and f"{self.function}()")

    def describe(self, operation: str) -> str:
        """Return a phrase such as "recv(tag=3) at main.py:7". An MPI call is named first."""
        if self.is_mpi_call and self.function not in operation.partition("(")[0]:
            operation = f"{self.function} [{operation}]"
        where = f"at {self.location}" if self.location else "in the background"
        return f"{operation} {where}".lstrip()


def is_hidden_file(filename: str) -> bool:
    return filename.startswith(_INTERNAL_PREFIXES) and not sys.flags.dev_mode


def hide_internal_frames(error: BaseException) -> None:
    """Remove shmem's frames from the tracebacks of `error` and of the exceptions linked to it."""
    errors = [error]
    for each in errors:  # the loop appends to it
        if not isinstance(each, _INTERNAL_ERRORS):
            visible = _copy_visible_entries(each.__traceback__)
            if visible or isinstance(each, ShmemError):  # its message suffices
                each.__traceback__ = visible
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for linked in (each.__cause__, each.__context__, *members):
            if linked is not None and not any(linked is other for other in errors):
                errors.append(linked)


def _copy_visible_entries(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry:
        if not is_hidden_file(_get_filename(entry.tb_frame)):
            entries.append(entry)
        entry = entry.tb_next
    return link_entries(entries)


def link_entries(entries: list[TracebackType]) -> TracebackType | None:
    """Return a new traceback of only `entries`, which begin with the outermost frame."""
    copy = None
    for entry in reversed(entries):
        copy = TracebackType(copy, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return copy


def _get_filename(frame: FrameType) -> str:
    """Attribute generated code, such as a dataclass's `__init__`, to the module that owns it."""
    filename = frame.f_code.co_filename
    return filename if filename != "<string>" else frame.f_globals.get("__file__") or filename


def walk_stack(frame: FrameType | None) -> Iterator[Frame]:
    while frame:
        yield Frame(_get_filename(frame), frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back


def find_call_site(frames: Iterable[Frame] | None = None) -> CallSite:
    """`frames` begins with the innermost frame. The default is the caller's stack."""
    call_site = CallSite()
    for filename, line_number, function in (
        walk_stack(sys._getframe()) if frames is None else frames
    ):
        if filename.startswith(_INTERNAL_PREFIXES):
            # shmem's own callers of an MPI call, such as an executor, must not hide its name.
            is_mpi_call = filename.startswith(_MPI_PREFIX)
            if (is_mpi_call or not call_site.is_mpi_call) and filename not in _DECORATORS:
                call_site = CallSite("", function, is_mpi_call)
        elif not filename.startswith(_WAITING_PREFIXES):
            return call_site._replace(location=f"{filename}:{line_number}")
    return CallSite()
