"""Point-to-point messages.

A receive matches the oldest message from its sender with the same `team` and `tag`. PEs are
numbered within `team`, and elements are paired in logical order.

Each call tries the compiled fast path, and falls back for ineligible arguments.
"""

import pickle
from typing import Any, NamedTuple

import numpy as np

from shmem import dispatch
from shmem.abi.p2p import (
    ITEMSIZE_SHIFT,
    LOADS,
    OBJECT,
    OBJECT_DTYPE,
    PEEKS,
    POLLS,
    RECEIVES,
    SENDS,
    MessageStatus,
)
from shmem.api.teams import Team
from shmem.collectives.team_handle import get_comm
from shmem.job.communicator import Communicator
from shmem.job.job import Job, get_active_job
from shmem.job.lifecycle import get_current_job
from shmem.memory.aliasing import may_alias
from shmem.p2p.channel import get_channel, native_channels
from shmem.p2p.deferred_request import DeferredRequest
from shmem.p2p.operation import Message, MessageSpec
from shmem.p2p.request import Request
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.frameless import OptionalArgument, arg, fast_path
from shmem.scheduling.operands import ContiguousBuffers, Operand, parse_operand, parse_pe
from shmem.scheduling.pending import find_dependencies
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.serialization import deserialize, serialize
from shmem.scheduling.stream import Stream, get_task_queue, submit_operations
from shmem.system.error_scope import call_on_error

__all__ = [
    "MessageInfo", "Request", "iprobe", "irecv", "isend", "probe", "recv", "recv_object", "send",
    "send_object", "sendrecv",
]  # fmt: skip

_SEND_RECV = SENDS | RECEIVES
_SEND_OBJECT, _RECV_OBJECT = SENDS | OBJECT, RECEIVES | OBJECT | LOADS
_PROBE, _IPROBE = RECEIVES | PEEKS, RECEIVES | PEEKS | POLLS
_NO_ELEMENTS = np.empty(0, np.uint8)


class MessageInfo(NamedTuple):
    """A message that no receive has matched. That of `send_object` is one element of `object`."""

    pe: int
    tag: int
    dtype: np.dtype
    count: int  # type: ignore[assignment]


def _get_comm_info(team: Team | None) -> int:
    """Return the address of the `CommInfo` of `team`, or 0 if the fast path is disabled."""
    if team is None:
        return dispatch.world_comm_info
    job = get_active_job()
    channel = job and native_channels.get(get_comm(job, team))
    return channel.address if channel else 0


def _skip_frame(entry_name: str, mode: int, call: str, *operands: object) -> Any:
    comm_info = OptionalArgument(arg.team, dispatch.get_cell("world_comm_info"), _get_comm_info)
    return fast_path(entry_name, comm_info, mode, call, *operands)


def _parse_envelope(
    comm: Communicator, call: str, mode: int, pe: Any, tag: Any
) -> tuple[int | None, int | None]:
    return (
        None if pe is None and mode & RECEIVES else parse_pe(f"{call}: pe", pe, comm.size),
        None if tag is None and mode & RECEIVES else parse_count(f"{call}: tag", tag),
    )


def _make_spec(
    job: Job, comm: Communicator, buffers: ContiguousBuffers, call: str, mode: int, *arguments: Any
) -> MessageSpec:
    """Validate the `(array, pe, tag)` of a send or a receive."""
    array, pe, tag = arguments
    if mode == SENDS:
        source = parse_operand(job, array, f"{call}: source")
        array = buffers.source(source, source.size)
    else:
        target = parse_operand(job, array, f"{call}: target", written=True)
        array = buffers.target(target, target.size, writes_all=False)
    return MessageSpec(array, *_parse_envelope(comm, call, mode, pe, tag))


def _transfer_blocking(
    call: str, sent: tuple | None, received: tuple | None, team: Team | None, stream: Stream | None
) -> int:
    """Run the slow path of a blocking call."""
    job = get_current_job()
    comm, buffers = get_comm(job, team), ContiguousBuffers()
    outgoing = _make_spec(job, comm, buffers, call, SENDS, *sent) if sent else None
    incoming = _make_spec(job, comm, buffers, call, RECEIVES, *received) if received else None
    if outgoing and incoming and may_alias(outgoing.array, incoming.array):
        outgoing = outgoing._replace(array=buffers.make_private_copy(outgoing.array))
    message = Message(comm, outgoing, incoming)
    if stream is not None and not recording.state.recording:
        message.on_posted = get_task_queue(stream).mark_posted
    submit_operations(job, buffers.wrap_operations(message), stream)
    return message.received if stream is None else 0


@_skip_frame("transfer_blocking", SENDS, "send", None, arg.source, arg.pe, arg.tag)
def send(
    source: Operand, pe: int, tag: int = 0, team: Team | None = None, stream: Stream | None = None
) -> None:
    """Send `source` to `pe`. Above 32 KiB, this blocks until a matching receive is posted."""
    _transfer_blocking("send", (source, pe, tag), None, team, stream)


@_skip_frame("transfer_blocking", RECEIVES, "recv", None, arg.target, arg.pe, arg.tag)
def recv(
    target: Operand,
    pe: int | None,
    tag: int | None = 0,
    team: Team | None = None,
    stream: Stream | None = None,
) -> int:
    """Receive a message with `pe` and `tag`, of which None matches any. `target` may be larger.

    Return the number of elements received, or 0 on a stream or during capture.
    """
    return _transfer_blocking("recv", None, (target, pe, tag), team, stream)


@_skip_frame(
    "transfer_blocking", _SEND_RECV, "sendrecv", None,
    arg.source, arg.send_pe, arg.send_tag, arg.target, arg.recv_pe, arg.recv_tag,
)  # fmt: skip
def sendrecv(
    target: Operand,
    source: Operand,
    send_pe: int,
    recv_pe: int | None,
    send_tag: int = 0,
    recv_tag: int | None = 0,
    team: Team | None = None,
    stream: Stream | None = None,
) -> int:
    """Run `send` and `recv` concurrently, so that neither blocks the other. Arrays may overlap."""
    sent, received = (source, send_pe, send_tag), (target, recv_pe, recv_tag)
    return _transfer_blocking("sendrecv", sent, received, team, stream)


def _start_slow_request(
    call: str, mode: int, array: Any, pe: Any, tag: Any, team: Team | None
) -> Request:
    """Run the slow path of `isend` or `irecv`."""
    job = get_current_job()
    comm = get_comm(job, team)
    forbid_capture(call)
    buffers = ContiguousBuffers()
    spec = _make_spec(job, comm, buffers, call, mode, array, pe, tag)
    message = Message(comm, spec, None) if mode == SENDS else Message(comm, None, spec)
    operations = buffers.wrap_operations(message)
    index = operations.index(message)

    def post() -> Request:
        for operation in operations[:index]:
            operation.run(job)
        return get_channel(job, comm).post(mode, call, operations[index + 1 :], *spec)

    if dependencies := find_dependencies(job, Footprint(operations)):
        channel = comm, mode, spec.rank, spec.tag
        return DeferredRequest(job, channel, operations, dependencies, post)
    return post()


def _abort_on_interrupt(error: BaseException) -> None:
    """The transfer may have started, and the caller gets no `Request` to wait on."""
    if isinstance(error, KeyboardInterrupt) and (job := get_active_job()):
        job.abort(error)


@_skip_frame("transfer_nonblocking", SENDS, "isend", (), arg.source, arg.pe, arg.tag)
def isend(source: Operand, pe: int, tag: int = 0, team: Team | None = None) -> Request:
    """Start a `send` that progresses in the background, and return its `Request`."""
    with call_on_error(_abort_on_interrupt):
        return _start_slow_request("isend", SENDS, source, pe, tag, team)


@_skip_frame("transfer_nonblocking", RECEIVES, "irecv", (), arg.target, arg.pe, arg.tag)
def irecv(
    target: Operand, pe: int | None, tag: int | None = 0, team: Team | None = None
) -> Request:
    """Start a `recv` that progresses in the background, and return its `Request`."""
    with call_on_error(_abort_on_interrupt):
        return _start_slow_request("irecv", RECEIVES, target, pe, tag, team)


def _transfer_without_array(
    team: Team | None, mode: int, call: str, status: object, frame: object, pe: Any, tag: Any
) -> Any:
    """Run the slow path of a probe or an object message, in order with the pending messages."""
    job = get_current_job()
    comm = get_comm(job, team)
    forbid_capture(call)
    spec = MessageSpec(_NO_ELEMENTS, *_parse_envelope(comm, call, mode, pe, tag))
    message = Message(comm, spec, None) if mode & SENDS else Message(comm, None, spec)
    for wait in find_dependencies(job, Footprint([message])):
        if mode & POLLS:
            return False
        wait()
    return get_channel(job, comm).transfer(mode, call, status, frame, spec.rank, spec.tag)


def send_object(obj: Any, pe: int, tag: int = 0, team: Team | None = None) -> None:
    """Send a copy of a picklable `obj` to `pe`. Above 32 KiB, this blocks as `send` does."""
    try:
        frame = serialize(obj)
    except (pickle.PicklingError, AttributeError) as error:
        raise TypeError(f"send_object: obj cannot be pickled: {error}") from error
    comm_info = _get_comm_info(team)
    if not dispatch.transfer_message(comm_info, _SEND_OBJECT, "send_object", None, frame, pe, tag):
        _transfer_without_array(team, _SEND_OBJECT, "send_object", None, frame, pe, tag)


def recv_object(pe: int | None = None, tag: int | None = None, team: Team | None = None) -> Any:
    """Return the object that `send_object` sent with `pe` and `tag`, of which None matches any."""
    comm_info = _get_comm_info(team)
    frame = dispatch.transfer_message(comm_info, _RECV_OBJECT, "recv_object", None, None, pe, tag)
    if frame is None:
        frame = _transfer_without_array(team, _RECV_OBJECT, "recv_object", None, None, pe, tag)
    return frame[0] if type(frame) is tuple else deserialize(frame)


def _probe(mode: int, call: str, pe: Any, tag: Any, team: Team | None) -> Any:
    status = MessageStatus()
    comm_info = _get_comm_info(team)
    is_found = dispatch.transfer_message(comm_info, mode, call, status, None, pe, tag)
    if is_found is None:
        is_found = _transfer_without_array(team, mode, call, status, None, pe, tag)
    if not is_found:
        return None
    job = get_current_job()
    comm, code = get_comm(job, team), status.dtype_code
    dtype = get_channel(job, comm).endpoint.dtypes.decode(code, comm.members[status.source])
    count = 1 if code == OBJECT_DTYPE else status.count // max(code >> ITEMSIZE_SHIFT, 1)
    return MessageInfo(status.source, status.tag, dtype, count)


def probe(pe: int | None = None, tag: int | None = None, team: Team | None = None) -> MessageInfo:
    """Wait for a message that a receive with these arguments would take, and describe it."""
    return _probe(_PROBE, "probe", pe, tag, team)


def iprobe(
    pe: int | None = None, tag: int | None = None, team: Team | None = None
) -> MessageInfo | None:
    """Return what `probe` would, or None if no such message has arrived."""
    return _probe(_IPROBE, "iprobe", pe, tag, team)
