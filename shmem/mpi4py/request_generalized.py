"""`MPI.Grequest`: a request that the program completes."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from shmem.mpi4py.errors import ERR_OTHER, ERR_REQUEST, MPIException
from shmem.mpi4py.request import Request, check_alias, make_request
from shmem.mpi4py.request_operations import Operation, poll_until
from shmem.mpi4py.status import Status

__all__ = ["Grequest"]


@dataclass(eq=False)
class _UserOperation(Operation):
    functions: Mapping[str, Callable[..., None] | None]
    arguments: tuple
    keywords: dict[str, Any]
    is_complete: bool = False
    is_freed: bool = False
    result: Any = None

    def call(self, name: str, *arguments: object) -> None:
        try:
            if function := self.functions[name]:
                function(*arguments, *self.arguments, **self.keywords)
        except Exception as error:
            traceback.print_exc()
            code = error.Get_error_code() if isinstance(error, MPIException) else ERR_OTHER
            raise MPIException(code, f"the request's {name}_fn failed") from error

    def test(self) -> bool:
        return self.is_complete

    def wait(self) -> None:
        poll_until("Grequest.Wait", self.test)

    def describe(self, status: Status) -> None:
        self.call("query", status)

    def finish(self, status: Status | None) -> Any:
        if status is None:
            self.describe(Status())
        self.call("free")
        return self.result

    def cancel(self) -> None:
        self.call("cancel", self.is_complete)

    def free(self) -> None:
        self.is_freed = True
        if self.is_complete:
            self.call("free")


class Grequest(Request):
    _operation: _UserOperation | None  # outlives `Free`, after which `Complete` is still due

    def __new__(cls, request: Request | None = None) -> Self:
        self = check_alias(super().__new__(cls, request), _UserOperation)
        self._operation = self._state
        return self

    @classmethod
    def Start(
        cls,
        query_fn: Callable[..., None] | None = None,
        free_fn: Callable[..., None] | None = None,
        cancel_fn: Callable[..., None] | None = None,
        args: tuple | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Grequest:
        functions = {"query": query_fn, "free": free_fn, "cancel": cancel_fn}
        return Grequest(make_request(_UserOperation(functions, args or (), kwargs or {})))

    def Complete(self) -> None:
        self.complete()

    def complete(self, obj: Any = None) -> None:
        operation = self._operation
        if operation is None or operation.is_complete:
            raise MPIException(ERR_REQUEST, "Complete: the request is null or complete")
        operation.result, operation.is_complete = obj, True
        if operation.is_freed:
            operation.call("free")
