"""The collectives of a communicator on Python objects. Every result is a copy, as in mpi4py."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

from shmem.collectives.frames import Frame, FrameCall, exchange_frames, load_frame
from shmem.mpi4py.comm_base import CommBase
from shmem.mpi4py.errors import ERR_ROOT
from shmem.mpi4py.op import SUM, Op
from shmem.mpi4py.pickling import pickle

type Combine = Callable[[Any, Any], Any]

_BCAST = FrameCall("Comm.bcast", from_root=True)
_BCAST_TO_OTHERS = replace(_BCAST, skips_root=True)
_GATHER = FrameCall("Comm.gather", to_root=True)
_SCATTER = FrameCall("Comm.scatter", from_root=True, is_per_peer=True)
_ALLGATHER = FrameCall("Comm.allgather")
_ALLTOALL = FrameCall("Comm.alltoall", is_per_peer=True)
_REDUCE = FrameCall("Comm.reduce", to_root=True, may_overflow=True)
_ALLREDUCE = FrameCall("Comm.allreduce", may_overflow=True)
_SCAN, _EXSCAN = FrameCall("Comm.scan"), FrameCall("Comm.exscan")
# The steps of a reduction whose objects are large: between pairs of ranks, and from rank 0.
_TREE_STEPS = {
    call: (FrameCall(call.name, is_per_peer=True), replace(_BCAST_TO_OTHERS, name=call.name))
    for call in (_REDUCE, _ALLREDUCE)
}
_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})


def load_object(frame: Any) -> Any:
    return load_frame(frame, pickle._load_frame)


def list_objects(values: Iterable[Any] | None, count: int) -> list[Any]:
    items = [None] * count if values is None else list(values)
    if len(items) != count:
        raise ValueError(f"expecting {count} items, got {len(items)}")
    return items


def _get_combine(op: Op | Combine) -> Combine:
    return op._state.combine if type(op) is Op and op._state else op


def _reduce_pairwise(values: list[Any], combine: Combine) -> Any:
    """Combine neighbors level by level, as mpi4py does, so that floats round alike."""
    step = 1
    while step < len(values):
        for index in range(0, len(values) - step, 2 * step):
            values[index] = combine(values[index], values[index + step])
        step *= 2
    return values[0]


class ObjectCollectives(CommBase):
    def _parse_root(self, call: FrameCall, root: Any) -> int:
        return self._parse_rank(f"{call.name}: root", root, ERR_ROOT)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        """Return the `obj` of `root`."""
        if type(root) is not int or not 0 <= root < self.size:
            root = self._parse_root(_BCAST, root)
        if root != self.rank:
            return exchange_frames(_BCAST, None, root, self.team, pickle._load_frame)[0]
        if type(obj) in _IMMUTABLE_TYPES:
            exchange_frames(_BCAST_TO_OTHERS, pickle._dump_frame(obj), root, self.team)
            return obj
        return exchange_frames(
            _BCAST, pickle._dump_frame(obj), root, self.team, pickle._load_frame
        )[0]

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        """Return a list of every rank's `sendobj` on `root`, and None on the other ranks."""
        if type(root) is not int or not 0 <= root < self.size:
            root = self._parse_root(_GATHER, root)
        return (
            exchange_frames(
                _GATHER, pickle._dump_frame(sendobj), root, self.team, pickle._load_frame
            )
            or None
        )

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        """Return item j of the `sendobj` of `root` on rank j."""
        if type(root) is not int or not 0 <= root < self.size:
            root = self._parse_root(_SCATTER, root)
        frames = None
        if root == self.rank:
            frames = tuple(map(pickle._dump_frame, list_objects(sendobj, self.size)))
        return exchange_frames(_SCATTER, frames, root, self.team, pickle._load_frame)[0]

    def allgather(self, sendobj: Any) -> list[Any]:
        """Return a list of every rank's `sendobj`."""
        return exchange_frames(
            _ALLGATHER, pickle._dump_frame(sendobj), None, self.team, pickle._load_frame
        )

    def alltoall(self, sendobj: Iterable[Any]) -> list[Any]:
        """Send item j of `sendobj` to rank j, and return the items for this rank, by sender."""
        frames = tuple(map(pickle._dump_frame, list_objects(sendobj, self.size)))
        return exchange_frames(_ALLTOALL, frames, None, self.team, pickle._load_frame)

    def reduce(self, sendobj: Any, op: Op | Combine = SUM, root: int = 0) -> Any:
        """Return the reduction of every rank's `sendobj` on `root`, and None on the other ranks."""
        if type(root) is not int or not 0 <= root < self.size:
            root = self._parse_root(_REDUCE, root)
        frame = pickle._dump_frame(sendobj)
        if (
            values := exchange_frames(_REDUCE, frame, root, self.team, pickle._load_frame)
        ) is False:
            return self._reduce_in_tree(_REDUCE, frame, _get_combine(op), root)
        return _reduce_pairwise(values, _get_combine(op)) if values else None

    def allreduce(self, sendobj: Any, op: Op | Combine = SUM) -> Any:
        """Return the reduction of every rank's `sendobj`."""
        frame = pickle._dump_frame(sendobj)
        if (
            values := exchange_frames(_ALLREDUCE, frame, None, self.team, pickle._load_frame)
        ) is False:
            return self._reduce_in_tree(_ALLREDUCE, frame, _get_combine(op), None)
        return _reduce_pairwise(values, _get_combine(op))

    def _reduce_in_tree(
        self, call: FrameCall, frame: Frame, combine: Combine, root: int | None
    ) -> Any:
        """Do the work of `_reduce_pairwise` with at most two large objects on any rank."""
        (to_partner, from_first), rank, size = _TREE_STEPS[call], self.rank, self.size
        value, step = load_object(frame) if rank % 2 == 0 else None, 1
        while step < size:
            frames: list[Frame] = [b""] * size
            if rank % (2 * step) == step:
                frames[rank - step] = frame if step == 1 else pickle._dump_frame(value)
            received = exchange_frames(to_partner, tuple(frames), None, self.team)
            if rank % (2 * step) == 0 and rank + step < size:
                value = combine(value, load_object(received[rank + step]))
            step *= 2
        if root != 0:
            received = exchange_frames(
                from_first, None if rank else pickle._dump_frame(value), 0, self.team
            )
            if rank and root in (rank, None):
                value = load_object(received[0])
        return value if root in (rank, None) else None

    def scan(self, sendobj: Any, op: Op | Combine = SUM) -> Any:
        """Return the reduction of the `sendobj` of ranks 0 to j on rank j."""
        frames = exchange_frames(_SCAN, pickle._dump_frame(sendobj), None, self.team)
        return reduce(_get_combine(op), map(load_object, frames[: self.rank + 1]))

    def exscan(self, sendobj: Any, op: Op | Combine = SUM) -> Any:
        """As `scan`, up to rank j - 1. Rank 0 gets None."""
        frames = exchange_frames(_EXSCAN, pickle._dump_frame(sendobj), None, self.team)
        return (
            reduce(_get_combine(op), map(load_object, frames[: self.rank])) if self.rank else None
        )
