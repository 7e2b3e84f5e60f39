"""`MPI.Request` and `Prequest`, with the Wait and Test families."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from shmem import dispatch
from shmem.abi.p2p import PEEKS, POLLS
from shmem.abi.state import process
from shmem.mpi4py import pickling
from shmem.mpi4py.constants import UNDEFINED
from shmem.mpi4py.errors import ERR_IN_STATUS, ERR_REQUEST, MPIException, add_unsupported
from shmem.mpi4py.handles import Handle
from shmem.mpi4py.request_operations import (
    COMPLETED,
    Operation,
    Transfer,
    as_operation,
    load_object,
    wait_until,
)
from shmem.mpi4py.status import Status, check_status
from shmem.p2p import request as native
from shmem.scheduling.frameless import arg, fast_path

__all__ = ["REQUEST_NULL", "Prequest", "Request"]

type Requests = Sequence[Request]
type Finisher = Callable[[Request, Status | None], Any]
type Statuses = list[Status] | None

_new = object.__new__
_FAST_POLL_COUNT = 16  # about as long as the general wait takes to set up


@dataclass(eq=False, slots=True)
class _Persistent:
    """Compiled code reads these slots: see `native.dispatch.mpi_requests`."""

    start: Callable[[], Any]  # returns the state of one round
    free: Callable[[], None] | None
    fast_start: Callable[[], Any]  # the same, or None to fall back
    active: Any = None


def _finish_fast(entry_name: str, requests: object, mode: int, status: object) -> Any:
    finish_request = dispatch.get_cell("finish_request")
    return fast_path(entry_name, requests, mode, status, finish_request)


class Request(Handle, error_class=ERR_REQUEST):
    """The state is an `Operation`, a `shmem.Request` or a `_Persistent`."""

    def _get_operation(self) -> Operation | None:
        """Return None if the request is null or inactive."""
        state = self._state.active if type(self._state) is _Persistent else self._state
        return None if state is None else as_operation(state)

    def _finish(self, operation: Operation | None, status: Status | None) -> Any:
        if type(self._state) is _Persistent:
            self._state.active = None
        else:
            self._state = None
        _describe(operation, status)
        return operation and operation.finish(status)

    @_finish_fast("finish_handle", arg.self, 0, arg.status)
    def Wait(self, status: Status | None = None) -> bool:
        self._wait(status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        state = self._state
        result = dispatch.finish_request(state, pickling.pickle._receive_mode, status)
        if result is None or type(result) is int:
            return self._wait(status)
        self._state = None
        return None if result is True else load_object(pickling.pickle, result)

    def _wait(self, status: Status | None) -> Any:
        if self._state is COMPLETED and status is None:
            self._state = None
            return None
        check_status(status)
        if self._state is COMPLETED:
            return self._finish(None, status)
        if operation := self._get_operation():
            operation.wait()
        return self._finish(operation, status)

    @_finish_fast("finish_handle", arg.self, POLLS, arg.status)
    def Test(self, status: Status | None = None) -> bool:
        return Request.test(self, status)[0]

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        if status is not None:
            check_status(status)
        if _test_requests((self,))[1]:
            return False, None
        return True, Request.wait(self, status)

    def Get_status(self, status: Status | None = None) -> bool:
        return Request.Get_status_any([self], status)[1]

    def Cancel(self) -> None:
        self._get_state()
        if operation := self._get_operation():
            operation.cancel()

    def Free(self) -> None:
        """An active operation still completes."""
        state = self._get_state()
        if operation := self._get_operation():
            operation.free()
        self._state = None
        if type(state) is _Persistent:
            state.start = state.fast_start = self._get_state  # raises for an alias
            if state.free:
                state.free()

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        return _complete_any(requests, status, Request.Wait, "Waitany")[0]

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        return _complete_any(requests, status, Request.wait, "waitany")[::2]

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _complete_any(requests, status, Request.Wait)[:2]

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        return _complete_any(requests, status, Request.wait)

    @classmethod
    def Get_status_any(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _complete_any(requests, status, _describe_request)[:2]

    @classmethod
    @_finish_fast("finish_handles", arg.requests, 0, None)
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        _finish_all(_check_requests(requests), range(len(requests)), statuses, Request.Wait)
        return True

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _finish_all(_check_requests(requests), range(len(requests)), statuses, Request.wait)

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _complete_all(requests, statuses, Request.Wait)[0]

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        return _complete_all(requests, statuses, Request.wait)

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _complete_all(requests, statuses, _describe_request)[0]

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _complete_some(requests, statuses, Request.Wait, "Waitsome")[0]

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _complete_some(requests, statuses, Request.wait, "waitsome")

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _complete_some(requests, statuses, Request.Wait)[0]

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _complete_some(requests, statuses, Request.wait)

    @classmethod
    def Get_status_some(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _complete_some(requests, statuses, _describe_request)[0]

    cancel, get_status, get_status_any = Cancel, Get_status, Get_status_any
    get_status_all, get_status_some = Get_status_all, Get_status_some


REQUEST_NULL = Request._define("REQUEST_NULL", None)
process.mpi_request_type, process.persistent_type = id(Request), id(_Persistent)
process.completed = id(COMPLETED)


def make_request(operation: Any) -> Request:
    request = _new(Request)
    request._state = operation
    return request


def _describe(operation: Operation | None, status: Status | None) -> None:
    if status is not None:
        status._clear()
        if operation:
            operation.describe(status)


def _check_requests(requests: Requests) -> Requests:
    for index in range(len(requests)):
        if not isinstance(request := requests[index], Request):
            Request._check_type("each request", request)
    return requests


@fast_path("test_handles", arg.requests, arg.limit, dispatch.get_cell("finish_request"))
def _test_requests(requests: Requests, limit: int | None = None) -> tuple[list[int], bool]:
    """Return up to `limit` indices of completed requests, and whether an incomplete one was seen.

    The first test of an incomplete message makes all possible progress, so later ones only peek.
    """
    indices, mode, has_incomplete = [], POLLS, False
    for index in range(len(_check_requests(requests))):
        if type(state := requests[index]._state) is _Persistent:
            state = state.active
        if state is None:
            continue
        if type(state) is native.Request or isinstance(state, Transfer):
            result = dispatch.finish_request(state, mode, None)
            if result is None:
                result = (state if isinstance(state, Transfer) else Transfer(state)).test(mode)
            is_done = result is not False
            mode = mode if is_done else POLLS | PEEKS
        else:
            is_done = state.test()
        if not is_done:
            has_incomplete = True
            continue
        indices.append(index)
        if len(indices) == limit:
            break
    return indices, has_incomplete


def _find_completed(requests: Requests, limit: int | None, call: str) -> list[int] | None:
    """Return up to `limit` indices, at least one if a `call` waits, or None if none is active."""
    for _ in range(_FAST_POLL_COUNT):
        indices, has_incomplete = _test_requests(requests, limit)
        if indices or not (has_incomplete and call):
            return indices if indices or has_incomplete else None

    def is_done() -> bool:
        indices[:], has_incomplete = _test_requests(requests, limit)
        return bool(indices) or not has_incomplete

    operations = (requests[index]._get_operation() for index in range(len(requests)))
    wait_until(call, list(filter(None, operations)), is_done)
    return indices or None


def _describe_request(request: Request, status: Status | None) -> None:
    _describe(request._get_operation(), status)


def _complete_any(
    requests: Requests, status: Status | None, finish: Finisher, call: str = ""
) -> tuple[int, bool, Any]:
    if status is not None:
        check_status(status)
    if indices := _find_completed(requests, 1, call):
        return indices[0], True, finish(requests[indices[0]], status)
    if indices is None:
        _describe(None, status)
    return UNDEFINED, indices is None, None


def _complete_some(
    requests: Requests, statuses: Statuses, finish: Finisher, call: str = ""
) -> tuple[Any, Any]:
    if (indices := _find_completed(requests, None, call)) is None:
        return None, None
    return indices, _finish_all(requests, indices, statuses, finish)


def _complete_all(requests: Requests, statuses: Statuses, finish: Finisher) -> tuple[bool, Any]:
    if _test_requests(requests)[1]:
        return False, None
    return True, _finish_all(requests, range(len(requests)), statuses, finish)


def _finish_all(
    requests: Requests, indices: Sequence[int], statuses: Statuses, finish: Finisher
) -> list[Any]:
    """Wait for all of `indices`, even if some fail, and return their results."""
    if statuses is not None:
        if isinstance(statuses, list) and len(statuses) < len(indices):
            statuses += [Status() for _ in range(len(statuses), len(indices))]
        for each in statuses[: len(indices)]:
            check_status(each)
    results, errors = [], []
    for position, index in enumerate(indices):
        status = statuses[position] if statuses and position < len(statuses) else None
        try:
            results.append(finish(requests[index], status))
        except MPIException as error:
            errors.append(f"request {index}: {error}")
    if errors:
        raise MPIException(ERR_IN_STATUS, "; ".join(errors))
    return results


def _start_request(request: Request) -> None:
    state = Prequest(request)._get_state()
    if state.active is not None:
        raise MPIException(ERR_REQUEST, "Start: the request is active: wait for it first")
    state.active = state.fast_start() or state.start()


class Prequest(Request):
    def __new__(cls, request: Request | None = None) -> Self:
        return check_alias(super().__new__(cls, request), _Persistent)

    @fast_path("start_handle", arg.self)
    def Start(self) -> None:
        _start_request(self)

    @classmethod
    @fast_path("start_handles", arg.requests, _start_request)
    def Startall(cls, requests: Sequence[Prequest]) -> None:
        for request in requests:
            _start_request(request)


add_unsupported(Prequest, "partitioned messages", "Pready Pready_range Pready_list Parrived")


def make_persistent_request(
    start: Callable[[], Any],
    free: Callable[[], None] | None = None,
    fast_start: Callable[[], Any] | None = None,
) -> Prequest:
    """Return a request whose `Start` calls `start`, which returns an operation."""
    return Prequest._from_state(_Persistent(start, free, fast_start or start))


def check_alias[Alias: Request](request: Alias, state_type: type) -> Alias:
    if request and not isinstance(request._state, state_type):
        raise TypeError(f"the request is not an MPI.{type(request).__name__}")
    return request
