"""The slow paths of MPI's messages: validation, derived datatypes and pickled objects."""

import operator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shmem import dispatch
from shmem.abi.p2p import CHECKED, HELD, HOLDS, MPI_RULES, OBJECT, PEEKS, RECEIVES, SENDS
from shmem.collectives.team_handle import get_comm
from shmem.jit.library import Library
from shmem.job.job import JobLocal
from shmem.job.lifecycle import get_current_job
from shmem.memory.aliasing import may_alias
from shmem.mpi4py.buffers import parse_buffer
from shmem.mpi4py.comm_base import CommBase
from shmem.mpi4py.constants import ANY_SOURCE, ANY_TAG, MAX_TAG, PROC_NULL
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.errors import ERR_RANK, ERR_TAG, ERR_TRUNCATE
from shmem.mpi4py.packing import Buffer
from shmem.mpi4py.pickling import Pickle
from shmem.mpi4py.request_operations import (
    COMPLETED,
    Operation,
    Transfer,
    as_operation,
    load_object,
)
from shmem.mpi4py.status import Status, check_status
from shmem.p2p import request as native
from shmem.p2p.channel import Channel
from shmem.scheduling.operands import parse_operand
from shmem.scheduling.recording import forbid_capture

type Spec = tuple[Any, Any, Any]  # a buffer specification or a frame, a rank and a tag

_MAX_KEYS = 256
_INT_RANGE = range(-(1 << 31), 1 << 31)
_get_strided_layout = operator.attrgetter("_state.strided_layout")


class _StridedLibrary(Library):
    stage_items: int
    copy_request_items: int


@cache
def _load_strided_library() -> _StridedLibrary:
    return _StridedLibrary("strided", ["dispatch.strided"])


class _Unpacking(NamedTuple):
    """The step that completes a receive into a packed copy, for a datatype with holes."""

    buffer: Buffer
    packed: np.ndarray

    @property
    def writes(self) -> list[np.ndarray]:
        return [self.buffer.memory]

    def run(self, job: object) -> None:
        self.buffer.unpack(self.packed)


class ObjectReceive(Transfer):
    """A receive of a frame with another `pickle`, or with a buffer that the program has passed.

    A frame may be longer than mpi4py's pickle, so a buffer that is too short is no error.
    """

    def __init__(self, request: native.Request, pickle: Pickle, buffer: Any = None) -> None:
        self.request, self._pickle, self._buffer = request, pickle, buffer

    def load(self, frame: bytes | np.ndarray) -> Any:
        if self._buffer is not None and len(frame) <= len(self._buffer):
            self._buffer[: len(frame)] = np.frombuffer(frame, np.uint8)
        return load_object(self._pickle, frame)


class Exchange(Operation):
    """A send and a receive under one request."""

    def __init__(self, send: Any, receive: Any) -> None:
        self._send, self._receive = as_operation(send), as_operation(receive)
        self.describe, self.finish = self._receive.describe, self._receive.finish  # type: ignore[method-assign]
        self.cancel = self._receive.cancel  # type: ignore[method-assign]

    def wait(self) -> None:
        self._send.wait()
        self._receive.wait()

    def test(self) -> bool:
        return self._send.test() and self._receive.test()


@dataclass
class _Codes:
    """What compiled code may decode, on all of a job's communicators: see CommInfo."""

    by_dtype: dict[np.dtype, int] = field(default_factory=dict)
    by_key_id: dict[int, int] = field(default_factory=dict)
    keys: list[object] = field(default_factory=list)  # so that no other object gets their `id`


_job_codes = JobLocal(lambda job: _Codes())


class MpiChannel(Channel):
    """The messages of an MPI communicator, which share their tags with those of its team."""

    def __init__(self, handle: CommBase) -> None:
        team, job = handle.team, get_current_job()
        self._codes = _job_codes.get(job)
        super().__init__(
            job,
            get_comm(job, team),
            MPI_RULES,
            self._codes.by_dtype,
            max_tag=MAX_TAG,
            datatype_codes=id(self._codes.by_key_id),
            raise_truncation=id(MpiChannel.raise_truncation),
            completed=id(COMPLETED),
        )
        self._handle = handle._from_state(handle._state)

    def parse_envelope(self, mode: int, call: str, rank: Any, tag: Any) -> tuple[int, int]:
        """Validate the rank and the tag of a send or a receive."""
        rank, tag, size = operator.index(rank), operator.index(tag), self.comm.size
        if mode & HELD:
            return rank, tag
        name, any_rank, any_tag = ("source", ", ANY_SOURCE", "ANY_TAG or ")
        if not mode & RECEIVES:
            name, any_rank, any_tag = "dest", "", ""
        if rank not in _INT_RANGE or tag not in _INT_RANGE:
            raise OverflowError(f"{call}: {name} {rank} or tag {tag} does not fit a C int")
        if not (0 <= rank < size or rank == PROC_NULL or (any_rank and rank == ANY_SOURCE)):
            detail = f"{call}: {name} must be PROC_NULL{any_rank} or 0 to {size - 1}, not {rank}"
            raise self._handle._make_error(ERR_RANK, detail)
        if not (tag >= 0 or (any_tag and tag == ANY_TAG)):
            detail = f"{call}: tag must be {any_tag}0 to {MAX_TAG}, not {tag}"
            raise self._handle._make_error(ERR_TAG, detail)
        return rank, tag

    def parse(self, mode: int, call: str, spec: Spec) -> tuple[Any, int, int]:
        """Validate one side of a call, and replace its buffer specification with a Buffer."""
        forbid_capture(call)
        data, rank, tag = spec
        rank, tag = self.parse_envelope(mode, call, rank, tag)
        if rank == PROC_NULL or mode & (OBJECT | PEEKS | HOLDS):
            return None if rank == PROC_NULL else data, rank, tag
        buffer = data if isinstance(data, Buffer) else parse_buffer(data, bool(mode & RECEIVES))
        if buffer.array is not None:
            parse_operand(self.endpoint.job, buffer.array, f"{call}: the buffer")
            self._enable_fast_path(data, buffer)
        if buffer.datatype._state and buffer.datatype._state.strided_layout:
            self._enable_strided_fast_path()
        return buffer, rank, tag

    def _enable_fast_path(self, spec: Any, buffer: Buffer) -> None:
        """Let compiled code decode the specifications that have the key of `spec`."""
        assert buffer.array is not None
        datatype, dtype = buffer.datatype, buffer.array.dtype
        if spec is buffer:
            return
        key, codes = self.endpoint.library.get_spec_key(spec), self._codes
        if id(key) in codes.by_key_id or not dtype.itemsize == datatype.size == datatype.extent:
            return
        # Any other Datatype may be freed, and a type stands for objects that are not decoded.
        is_immutable = (
            key._constant_name if isinstance(key, Datatype) else not isinstance(key, type)
        )
        if is_immutable and len(codes.keys) < _MAX_KEYS:
            codes.keys.append(key)
            codes.by_key_id.setdefault(id(key), self.endpoint.dtypes.encode(dtype))

    def _enable_strided_fast_path(self) -> None:
        if not self._info.stage_items:
            library, code = _load_strided_library(), self.endpoint.dtypes.encode(np.dtype(np.uint8))
            self._strided_context = Datatype, _get_strided_layout, code, library.copy_request_items
            self._info.strided_context = id(self._strided_context)
            self._info.stage_items = library.stage_items

    def complete(
        self, mode: int, call: str, status: Status | None, sent: Spec | None, received: Spec | None
    ) -> Any:
        """Run the slow path of a blocking call, and return the result of `transfer_blocking`."""
        check_status(status)
        specs: list[Any] = []
        buffer = None
        if sent:
            specs += self.parse(mode & ~RECEIVES, call, sent)
            if isinstance(specs[0], Buffer):
                specs[0] = specs[0].pack()
        if received:
            buffer, *envelope = self.parse(mode & ~SENDS, call, received)
            specs += buffer and buffer.get_target(), *envelope
        if buffer and sent and specs[0] is not None and may_alias(specs[0], specs[-3]):
            specs[0] = specs[0].copy()
        if not buffer:
            return self.transfer(mode, call, status, *specs)
        status = Status() if status is None and buffer.array is None else status
        result = self.transfer(mode, call, status, *specs)
        if status is not None:
            buffer.unpack(specs[-3], status.count)
        return result

    def start(self, mode: int, call: str, spec: Spec, is_buffered: bool = False) -> Any:
        """Run the slow path of a non-blocking call, and return the state of its request."""
        data, *envelope = self.parse(mode, call, spec)
        if not isinstance(data, Buffer):
            request = self.post(mode, call, (), data, *envelope)
        elif mode & SENDS:
            array = data.pack()
            array = array.copy() if is_buffered and array is data.array else array
            request = self.post(mode, call, (), array, *envelope)
        elif data.array is not None:
            request = self.post(mode, call, (), data.array, *envelope)
        else:
            # `parse` may have just enabled the fast path for this datatype.
            request = dispatch.post_message(self.address, mode | CHECKED, call, (), *spec)
            if request is None:
                packed = data.pack()  # a shorter message leaves the rest unchanged
                request = self.post(mode, call, [_Unpacking(data, packed)], packed, *envelope)
        return COMPLETED if is_buffered else request

    def raise_truncation(self, call: str, nbytes: int, status: Status | None) -> NoReturn:
        if status is not None:
            status.error, status.count = ERR_TRUNCATE, 0
        detail = f"{call}: the message has {nbytes} bytes, which is more than the buffer holds"
        raise self._handle._make_error(ERR_TRUNCATE, detail)
