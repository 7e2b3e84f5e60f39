"""Collectives on Python objects, which travel pickled, and on scalars.

Each returns a value, so it first waits for the `stream` that it is given, and cannot be captured.
"""

from collections.abc import Iterable
from pickle import PicklingError
from typing import Any

from shmem.api.teams import Team
from shmem.collectives.frames import Frame, FrameCall, exchange_frames
from shmem.collectives.scalars import reduce_scalar
from shmem.collectives.team_handle import get_comm, get_rank
from shmem.job.lifecycle import get_current_job
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.serialization import deserialize, serialize
from shmem.scheduling.stream import Stream, get_task_queue

__all__ = [
    "allgather_object", "allreduce_value", "alltoall_object", "broadcast_object", "gather_object",
    "scatter_object",
]  # fmt: skip

_BROADCAST = FrameCall("broadcast_object", from_root=True, skips_root=True)
_GATHER = FrameCall("gather_object", to_root=True)
_SCATTER = FrameCall("scatter_object", from_root=True, is_per_peer=True, skips_root=True)
_ALLGATHER = FrameCall("allgather_object")
_ALLTOALL = FrameCall("alltoall_object", is_per_peer=True)


def _wait_for_stream(call: str, stream: Stream) -> None:
    forbid_capture(call)
    get_task_queue(stream).wait_for_tasks(call)


def _serialize(value: object) -> Frame:
    try:
        return serialize(value)
    except (PicklingError, AttributeError) as error:
        raise TypeError(f"the object cannot be pickled: {error}") from error


def _list_per_member(call: FrameCall, objs: Any, team: Team | None) -> list[Any]:
    size = get_comm(get_current_job(), team).size
    if not hasattr(objs, "__iter__"):
        raise TypeError(f"{call.name}: objs must be a sequence, not {type(objs).__name__}")
    if len(values := list(objs)) != size:
        raise ValueError(
            f"{call.name}: objs needs one entry for each of {size} PEs, not {len(values)}"
        )
    return values


@collective_call
def broadcast_object(
    obj: Any, root: int, team: Team | None = None, stream: Stream | None = None
) -> Any:
    """Return the `obj` of `root`: the object itself on `root`, and a copy on the other PEs."""
    if stream is not None:
        _wait_for_stream(_BROADCAST.name, stream)
    if get_rank(team) == root:
        exchange_frames(_BROADCAST, _serialize(obj), root, team)
        return obj
    return exchange_frames(_BROADCAST, None, root, team, deserialize)[0]


@collective_call
def gather_object(
    obj: Any, root: int, team: Team | None = None, stream: Stream | None = None
) -> list[Any] | None:
    """Return a list of copies of every member's `obj` on `root`, and None on the other PEs."""
    if stream is not None:
        _wait_for_stream(_GATHER.name, stream)
    return exchange_frames(_GATHER, _serialize(obj), root, team, deserialize) or None


@collective_call
def scatter_object(
    objs: Iterable[Any] | None, root: int, team: Team | None = None, stream: Stream | None = None
) -> Any:
    """Return entry j of the `objs` of `root` on PE j: a copy, except on `root` itself.

    The other PEs ignore `objs`.
    """
    if stream is not None:
        _wait_for_stream(_SCATTER.name, stream)
    if (rank := get_rank(team)) == root:
        values = _list_per_member(_SCATTER, objs, team)
        frames = [b"" if pe == rank else _serialize(value) for pe, value in enumerate(values)]
        exchange_frames(_SCATTER, tuple(frames), root, team)
        return values[rank]
    return exchange_frames(_SCATTER, None, root, team, deserialize)[0]


@collective_call
def allgather_object(obj: Any, team: Team | None = None, stream: Stream | None = None) -> list[Any]:
    """Return a list of copies of every member's `obj`."""
    if stream is not None:
        _wait_for_stream(_ALLGATHER.name, stream)
    return exchange_frames(_ALLGATHER, _serialize(obj), None, team, deserialize)


@collective_call
def alltoall_object(
    objs: Iterable[Any], team: Team | None = None, stream: Stream | None = None
) -> list[Any]:
    """Send `objs[j]` to PE j. Return a list of copies of the objects for this PE, by sender."""
    if stream is not None:
        _wait_for_stream(_ALLTOALL.name, stream)
    frames = tuple(map(_serialize, _list_per_member(_ALLTOALL, objs, team)))
    return exchange_frames(_ALLTOALL, frames, None, team, deserialize)


@collective_call
def allreduce_value(
    value: Any, op: str = "sum", team: Team | None = None, stream: Stream | None = None
) -> Any:
    """Reduce every member's Python or NumPy scalar with `op`, as `allreduce` does, and return it.

    Different types are promoted by NumPy's rules. Python integers do not wrap.
    """
    if stream is not None:
        _wait_for_stream("allreduce_value", stream)
    return reduce_scalar(value, op, team)
