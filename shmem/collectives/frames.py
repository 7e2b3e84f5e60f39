"""The transport of all collectives on objects. It moves frames: see `scheduling.serialization`.

Frames that fit a staging buffer take one synchronization. If any does not, the members exchange
the sizes of all parts, and then move the parts with `broadcast` or `alltoallv`.
"""

import ctypes
import marshal
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.frames import TABLE_WORDS
from shmem.abi.layout import CACHE_LINE, WORD, round_up
from shmem.abi.signature import Signature
from shmem.collectives.algorithms.frames import emit_frame_exchange
from shmem.collectives.algorithms.registry import BROADCAST
from shmem.collectives.lowering import create_context
from shmem.collectives.program_cache import get_cached_program
from shmem.collectives.slow_path import issue_collective
from shmem.collectives.team_handle import TeamHandle, get_comm
from shmem.collectives.variable_count import exchange_rows
from shmem.job.communicator import Communicator
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address, view_bytes
from shmem.program.builder import Value
from shmem.scheduling.call_scope import exclude_error
from shmem.scheduling.operands import parse_pe
from shmem.scheduling.operation import LoweringContext
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.serialization import Part, deserialize, raise_trim_threshold
from shmem.system.error_scope import call_on_error
from shmem.system.errors import ShmemError

type Loader = Callable[[Any], Any]
type Frame = bytes | list[Part]
# What a sender passes: one frame for all, or a tuple of one for each member. Other PEs pass None.
type Frames = Frame | tuple[Frame, ...] | None

_BYTE = np.dtype(np.uint8)
# From this size, copying a part costs more than moving it with a collective of its own.
_SEPARATE_PART_BYTES = 128 << 10
_allocate_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class FrameCall:
    """Who sends to whom. By default each member sends one frame to all."""

    name: str
    from_root: bool = False
    to_root: bool = False
    is_per_peer: bool = False
    skips_root: bool = False  # a root that sends receives nothing. The other members need not agree
    operator: str | None = None
    # Whether the caller moves large frames itself among three or more members. It then gets False.
    may_overflow: bool = False

    @cached_property
    def for_sizes(self) -> FrameCall:
        return replace(self, to_root=False, is_per_peer=False, may_overflow=False, skips_root=False)

    def get_ranks(self, size: int, root: Any) -> tuple[Sequence[int], Sequence[int]]:
        """Return the senders and the receivers."""
        receivers = (
            [rank for rank in range(size) if rank != root] if self.skips_root else range(size)
        )
        return [root] if self.from_root else range(size), [root] if self.to_root else receivers


def exchange_frames(
    call: FrameCall, frames: Frames, root: Any, team: TeamHandle | None, load: Loader | None = None
) -> Any:
    """Return a list of the frames for this PE, by sender; with `load`, of their objects."""
    try:
        received = dispatch.exchange_frames(call, None, frames, None, root, team, None, load)
    except Exception as error:
        _exclude_load_error(error, team)
        raise
    if type(received) is list:
        return received
    if received is None:
        received = _issue_frames(call, frames, root, team)
    if received is False:
        received = _exchange_parts(call, frames, root, team)
    try:
        return [load_frame(frame, load) for frame in received] if load and received else received
    except Exception as error:
        _exclude_load_error(error, team)
        raise


def _exclude_load_error(error: Exception, team: TeamHandle | None) -> None:
    """The call is complete, so the members' sequences still agree, unless the job has failed."""
    with suppress(ShmemError):
        exclude_error(error, get_comm(get_current_job(), team))


def load_frame(frame: Frame | np.ndarray, load: Loader) -> Any:
    """Return the object in a frame from `exchange_frames`. It shares no memory with a sent one."""
    if isinstance(frame, bytes) or load is deserialize:
        return load(frame)
    return load(b"".join(frame if isinstance(frame, list) else [frame]))


def _issue_frames(call: FrameCall, frames: Frames, root: Any, team: TeamHandle | None) -> Any:
    """The slow path of `dispatch.exchange_frames`, which gives False if some frame did not fit."""
    job = get_current_job()
    comm, library = get_comm(job, team), dispatch.get_frame_library()
    forbid_capture(call.name)
    key = call, None, None, None, root, team
    if call.from_root or call.to_root:
        root = parse_pe(f"{call.name}: root", root, comm.size)

    def emit(lowering: LoweringContext, inputs: Sequence[Value]) -> None:
        context = create_context(lowering, comm, Signature(call.name, None, call.operator, root), 0)
        ranks = call.get_ranks(comm.size, root)
        table, frames, *_ = inputs
        emit_frame_exchange(context, *ranks, call.is_per_peer, library.pack_frames, frames, table)

    def run() -> Any:
        table = array("q", bytes(WORD * TABLE_WORDS))
        program.run(table.buffer_info()[0], id(frames))
        return library.read_frames(table.buffer_info()[0], frames)

    program = get_cached_program(job, comm, (call, root), emit)
    if job.profiler:
        with job.profiler.span(f"{call.name}()"):
            return run_in_order(job, [comm], run)
    received = run_in_order(job, [comm], run)
    dispatch.insert_program(key, program, target_blocks=0, source_blocks=0)
    return received


def _merge_parts(frame: Frame) -> list[Any]:
    """Return the parts of `frame`, with each run of small ones joined."""
    merged: list[Any] = []
    parts = frame if isinstance(frame, list) else [frame]
    for is_large, group in groupby(parts, lambda part: len(part) >= _SEPARATE_PART_BYTES):
        run = list(group)
        merged += run if is_large else [b"".join(run)]
    return merged


def _exchange_parts(call: FrameCall, frames: Frames, root: Any, team: TeamHandle | None) -> Any:
    """Do the work of `exchange_frames` after an overflow."""
    job = get_current_job()
    comm = get_comm(job, team)
    if call.may_overflow and comm.size > 2:
        return False
    with call_on_error(job.abort):  # the other members are inside the call
        sent: Any = frames if type(frames) is tuple else () if frames is None else (frames,)
        parts = list(map(_merge_parts, sent))
        if call.is_per_peer and parts:
            parts[comm.rank] = []
        own_sizes = [[len(part) for part in frame] for frame in parts]
        is_bytes = all(type(part) is bytes for frame in parts for part in frame)
        root = None if root is None else int(root)
        size_root = root if call.from_root else None
        header = marshal.dumps((own_sizes, is_bytes))
        headers = exchange_frames(call.for_sizes, header, size_root, team, marshal.loads)
        sizes = [each[0] for each in headers]
        raise_trim_threshold(sum(sum(map(sum, each)) for each in sizes).bit_length())
        if call.from_root and not call.is_per_peer:
            received = [
                _broadcast_parts(parts and parts[0], sizes[0][0], headers[0][1], root, team)
            ]
        else:
            received = _send_parts(call, comm, parts, sizes, root, team)
    senders, receivers = call.get_ranks(comm.size, root)
    if comm.rank in senders and comm.rank in receivers:
        received[senders.index(comm.rank)] = sent[comm.rank * call.is_per_peer]
    return received if comm.rank in receivers else []


def _broadcast_parts(
    parts: Sequence[Any], sizes: list[int], is_bytes: bool, root: Any, team: TeamHandle | None
) -> Any:
    """Parts that are all `bytes` arrive as such, so that they can become part of the object."""
    frame: Any = None
    if not parts and is_bytes:
        frame = parts = [_allocate_bytes(None, size) for size in sizes]
    elif not parts:
        frame = np.empty(sum(sizes), _BYTE)
        parts = [frame[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
    for part in parts:
        block = view_bytes(get_address(np.frombuffer(part, _BYTE)), len(part))  # writable
        if not dispatch.run_cached(BROADCAST, block, block, None, root, team, None):
            issue_collective(BROADCAST, block, block, None, root, team, None)
    return frame


def _send_parts(
    call: FrameCall,
    comm: Communicator,
    parts: list[list[Any]],
    sizes: list[list[list[int]]],
    root: Any,
    team: TeamHandle | None,
) -> list[Any]:
    """Send part k of every frame in one `alltoallv`. `sizes` is by sender, receiver and part."""
    rank, size = comm.rank, comm.size
    senders, receivers = call.get_ranks(size, root)
    incoming: list[list[int]] = [[]] * size
    for pe, frame_sizes in zip(senders, sizes, strict=True):
        if pe != rank and rank in receivers:
            incoming[pe] = frame_sizes[rank * call.is_per_peer]
    starts = [0, *accumulate(round_up(sum(each), CACHE_LINE) for each in incoming)]
    target = np.empty(starts.pop(), _BYTE)
    ends = starts.copy()
    for index in range(max(len(frame) for frame_sizes in sizes for frame in frame_sizes)):
        blocks = [frame[index] if index < len(frame) else b"" for frame in parts] or [b""]
        if call.is_per_peer and parts:
            counts, displs = list(map(len, blocks)), None
        else:
            counts, displs = (
                [len(blocks[0]) * (pe != rank and pe in receivers) for pe in range(size)],
                [0] * size,
            )
        blocks = [block for block in blocks if len(block)]
        source = np.frombuffer(blocks[0] if len(blocks) == 1 else b"".join(blocks), _BYTE)
        expected = [each[index] if index < len(each) else 0 for each in incoming]
        exchange_rows(call.name, target, source, root, team, None, counts, expected, displs, ends)
        ends = [end + count for end, count in zip(ends, expected, strict=True)]
    return [target[starts[pe] : ends[pe]] for pe in senders] if rank in receivers else []
