"""The scope of a public collective call, which counts the calls that fail on this PE.

The count is part of the signature of the communicator's next collective. If a call raised on some
members only, that collective raises `MismatchError` and is never matched with the wrong call.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps

from shmem.jit.library import get_core
from shmem.job.communicator import Communicator
from shmem.job.job import get_active_job
from shmem.job.lifecycle import get_current_job
from shmem.system.error_scope import call_on_error

set_vectorcall = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)(
    ("PyFunction_SetVectorcall", ctypes.pythonapi)
)


class CommOwner:
    """An argument that selects the communicators of a collective: a team, a queue or a graph."""

    def _get_comms(self) -> Sequence[Communicator] | None:
        """Return the communicators, or None to leave the choice to the next argument."""
        raise NotImplementedError


def find_comms(arguments: Iterable[object]) -> Sequence[Communicator]:
    """Return the communicators that `arguments` select; by default the world's."""
    job = get_current_job()
    for argument in arguments:
        if isinstance(argument, CommOwner) and (comms := argument._get_comms()) is not None:
            return comms
    return [job.world]


def exclude_error(error: BaseException, comm: Communicator) -> bool:
    """Keep all enclosing scopes from counting `error` on `comm`. Return False if already done."""
    addresses: set[int] = vars(error).setdefault("_shmem_handled_comms", set())
    is_new = comm.address not in addresses
    addresses.add(comm.address)
    return is_new


def _count_error(comms: Iterable[Communicator], error: BaseException) -> None:
    for comm in comms:
        comm.state.argument_errors += exclude_error(error, comm)


def count_argument_errors(*comms: Communicator) -> call_on_error:
    """Return the `with` form of `collective_call`, for arguments that do not select `comms`."""
    return call_on_error(_count_error, comms)


def _count_failed_call(arguments: list[object], error: BaseException) -> None:
    # An argument error can precede the implicit `init`. Any other error came from `init` itself.
    if get_active_job() or isinstance(error, TypeError | ValueError):
        with suppress(Exception):  # a failed job or an invalid team has no next collective
            _count_error(find_comms(arguments), error)


def collective_call[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a collective function, so that any exception from it counts as `count_rejection`.

    That includes a misspelled keyword. The call counts on the team among its arguments, or else
    on the world, and once only, even if the exception comes from a nested collective.
    """
    on_error = _count_failed_call  # `call_in_scope` reads this and `function` from the closure

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with call_on_error(on_error, [*args, *kwargs.values()]):
            if get_active_job():  # the core library is loaded, so later calls can skip this frame
                set_vectorcall(call, get_core().call_in_scope)
            return function(*args, **kwargs)

    return call
