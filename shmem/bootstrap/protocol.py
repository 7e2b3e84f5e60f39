"""The messages of the bootstrap.

    PE -> Ready          coordinator -> Ready          when the connection opens
    PE -> JoinRequest    coordinator -> JoinAck
                         coordinator -> SegmentInfo    when all PEs have joined
    PE -> MapAck         coordinator -> StartJob       when all have mapped the segment

At any point either side may send ErrorReply. Any process can connect to the port, so a message is
msgpack of bounded size, and each field's type is checked.
"""

from typing import Any, NamedTuple, get_args

import msgpack
import zmq

MAX_MESSAGE_SIZE = 64 << 10

_PROTOCOL = "shmem"
_MAX_POLL_SECONDS = 3600


class Ready(NamedTuple):
    pass


class JoinRequest(NamedTuple):
    version: str
    job_id: str
    pe: int
    n_pes: int
    heap_size: int
    segment_size: int
    host_id: str
    host_name: str
    pid_namespace: int
    uid: int
    pid: int
    cpus: list[int]
    cpu_quota: int
    timeout: float
    seconds_left: float


class JoinAck(NamedTuple):
    pass


class SegmentInfo(NamedTuple):
    path: str


class MapAck(NamedTuple):
    pass


class StartJob(NamedTuple):
    pids: list[int]
    usable_cores: int
    own_cores: int


class ErrorReply(NamedTuple):
    reason: str
    blames_peer: bool = False


Message = Ready | JoinRequest | JoinAck | SegmentInfo | MapAck | StartJob | ErrorReply

_MESSAGE_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def encode_message(message: Message) -> bytes:
    body = [_PROTOCOL, type(message).__name__, message._asdict()]
    return msgpack.packb(body, unicode_errors="backslashreplace")


def decode_message(data: bytes) -> Message | None:
    """Return the message in `data`, or None if `data` is not a valid message."""
    if len(data) > MAX_MESSAGE_SIZE:
        return None
    try:
        protocol, name, fields = msgpack.unpackb(data)
        kind = _MESSAGE_TYPES[name]
        values = [fields[field] for field in kind._fields]
    except ValueError, TypeError, KeyError:
        return None
    types = (kind.__annotations__[field] for field in kind._fields)
    is_valid = protocol == _PROTOCOL and all(map(_has_type, values, types, strict=False))
    return kind(*values) if is_valid else None


def _has_type(value: object, annotation: Any) -> bool:
    if annotation == list[int]:
        return type(value) is list and all(type(item) is int for item in value)
    return type(value) is annotation


def poll_events(poller: zmq.Poller, seconds: float) -> dict[Any, int]:
    """Wait for events. `seconds` may be negative or infinite; a long wait may end early."""
    return dict(poller.poll(int(min(max(seconds, 0), _MAX_POLL_SECONDS) * 1000) + 1))
