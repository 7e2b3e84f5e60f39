"""Non-blocking requests."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

from shmem import dispatch
from shmem.abi.executor import OBJECT_HEADER
from shmem.abi.p2p import (
    ANY_PE,
    ANY_TAG,
    CHECKED,
    ITEMSIZE_SHIFT,
    POLLS,
    Command,
    MessageStatus,
    RequestObject,
)
from shmem.p2p.endpoint import Endpoint
from shmem.program.executable import wait_for_cma_writes
from shmem.scheduling.frameless import arg, fast_path
from shmem.scheduling.operation import Operation
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import ShmemError


class Request:
    """A pending `isend` or `irecv`. It owns its array until `wait` or `test` reports completion."""

    # Compiled code creates and finalizes requests: see RequestObject.
    __slots__ = ("_array", "_call", "_channel", "_comm_info", "_record", "_unpacking")
    _array: Any
    _call: str
    _channel: Any  # a Channel
    _comm_info: int
    _record: int
    _unpacking: Sequence[Operation]

    def __new__(cls, *arguments: object) -> Self:
        if cls is Request:
            raise TypeError("a Request comes from shmem.isend or shmem.irecv")
        return super().__new__(cls)

    @fast_path("finish_request", arg.self, 0, None)
    def wait(self) -> None:
        """Return once the array may be used again."""
        self._finish("Request.wait", is_blocking=True)

    def test(self) -> bool:
        """Return whether the request is done, without blocking."""
        if (result := dispatch.finish_request(self, POLLS, None)) is None:
            return self._finish("Request.test", is_blocking=False)
        return result is not False

    def cancel(self) -> bool:
        """Withdraw a receive that no message has matched, and return whether it is cancelled.

        A cancelled request is done. Any other request goes on, and must still be waited for.
        """
        endpoint = self._get_endpoint("Request.cancel")
        with endpoint.unpacking_lock:  # a cancelled request is done, but must not be unpacked
            if is_cancelled := bool(endpoint.run(Command.CANCEL, self._record)):
                self._unpacking = ()
                self._complete()
        return is_cancelled

    def _get_endpoint(self, call: str) -> Endpoint:
        forbid_capture(call)
        endpoint: Endpoint = self._channel.endpoint
        endpoint.job.check()
        return endpoint

    def _finish(self, call: str, is_blocking: bool) -> bool:
        """Run the slow path of `wait` or `test`."""
        try:
            endpoint = self._get_endpoint(call)
            if is_blocking:
                endpoint.wait(self._call, self._record)
            elif not endpoint.test(self._record):
                return False
        except BaseException:
            if (job := self._channel.endpoint.job).has_failed:
                wait_for_cma_writes(job)
            raise
        self._complete()
        return True

    def _complete(self) -> None:
        endpoint = self._channel.endpoint
        if self._unpacking:
            with endpoint.unpacking_lock:
                for operation in self._unpacking:
                    operation.run(endpoint.job)
                self._unpacking = ()
        endpoint.pending.discard(self)

    def _get_status(self) -> MessageStatus:
        if self in self._channel.endpoint.pending:
            raise ShmemError("the request is not done: wait for it first")
        status = MessageStatus()
        self._channel.endpoint.library.finish_request(self, CHECKED, status)
        return status

    @property
    def pe(self) -> int | None:
        """The member of the team that the message went to or came from."""
        return None if (rank := self._get_status().source) == ANY_PE else rank

    @property
    def tag(self) -> int | None:
        """The tag of the message."""
        return None if (tag := self._get_status().tag) == ANY_TAG else tag

    @property
    def count(self) -> int:
        """The number of elements in the message; 0 if the request was cancelled."""
        status = self._get_status()
        return int(status.count // max(status.dtype_code >> ITEMSIZE_SHIFT, 1))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a request cannot be copied or pickled")  # each would recycle the record


assert Request.__slots__ == tuple(sorted(f"_{field[0]}" for field in RequestObject._fields_))
assert Request.__basicsize__ == OBJECT_HEADER + len(bytes(RequestObject()))
