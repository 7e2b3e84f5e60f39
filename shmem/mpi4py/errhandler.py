"""Error handlers and hints, which communicators and windows both have."""

import operator
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from shmem.api.openshmem.queries import global_exit
from shmem.mpi4py import rc
from shmem.mpi4py.attributes import AttributeHolder, AttributeState
from shmem.mpi4py.errors import ERR_ERRHANDLER, MPIException
from shmem.mpi4py.handles import Handle
from shmem.mpi4py.info import Info, parse_info
from shmem.system.errors import ShmemError

__all__ = ["ERRHANDLER_NULL", "ERRORS_ABORT", "ERRORS_ARE_FATAL", "ERRORS_RETURN", "Errhandler"]


def abort_job(status: int) -> NoReturn:
    """End all PEs. This PE ends at once, whichever thread calls, and no `except` can prevent it."""
    with suppress(SystemExit, ShmemError):
        global_exit(status)
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(status % 256 or int(status != 0))


def _abort_on_error(handle: Handle, error: MPIException) -> None:
    print(f"{error} (the error handler ends the job)", file=sys.stderr)
    abort_job(int(error))


class Errhandler(Handle, error_class=ERR_ERRHANDLER):
    """The state is a function of a handle and an exception."""


ERRHANDLER_NULL = Errhandler._define("ERRHANDLER_NULL", None)
ERRORS_RETURN = Errhandler._define("ERRORS_RETURN", lambda handle, error: None)
ERRORS_ARE_FATAL = Errhandler._define("ERRORS_ARE_FATAL", _abort_on_error)
ERRORS_ABORT = Errhandler._define("ERRORS_ABORT", lambda *arguments: _abort_on_error(*arguments))


class ErrhandlerState(AttributeState):
    def __init__(self, name: str = "") -> None:
        super().__init__(name)
        self.errhandler: Errhandler | None = None  # None for the default of `rc.errors`
        self.hints: dict[str, str] = {}


class ErrhandlerHolder(AttributeHolder):
    """A handle whose state is an `ErrhandlerState`."""

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], None]) -> Errhandler:
        if not callable(errhandler_fn):
            raise TypeError(f"errhandler_fn must be callable, not {errhandler_fn!r}")
        return Errhandler._from_state(lambda handle, error: errhandler_fn(handle, int(error)))

    def Get_errhandler(self) -> Errhandler:
        defaults = {"exception": ERRORS_RETURN, "abort": ERRORS_ABORT}
        default = defaults.get(rc._get_option("errors"), ERRORS_ARE_FATAL)
        return Errhandler(self._get_state().errhandler or default)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        function = Errhandler._check_type("errhandler", errhandler)._get_state()
        self._get_state().errhandler = Errhandler._from_state(function)

    def Call_errhandler(self, errorcode: int) -> None:
        self._get_state()
        if operator.index(errorcode):
            self._make_error(errorcode, "")

    def _make_error(self, code: int, detail: str) -> MPIException:
        """Run the error handler, and return the exception for the caller to raise."""
        error = MPIException(code, detail)
        if self._state is not None:
            self.Get_errhandler()._state(self._from_state(self._state), error)
        return error

    def Get_info(self) -> Info:
        return Info.Create(self._get_state().hints)

    def Set_info(self, info: Info) -> None:
        self._get_state().hints.update(parse_info(info))

    info = property(Get_info, Set_info)
