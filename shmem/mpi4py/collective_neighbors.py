"""The neighborhood collectives of a Cartesian communicator.

A buffer has a block for each *direction*: two per dimension, down and then up. What a rank sends
in direction k, its neighbor receives from the opposite direction, k ^ 1.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from shmem.collectives.algorithms.registry import ALLTOALL
from shmem.collectives.frames import Frame, FrameCall, exchange_frames
from shmem.mpi4py.buffers import parse_buffer, parse_vector, parse_vector_w
from shmem.mpi4py.collective_calls import CollectiveBase, Methods, define_exchange, make_calls
from shmem.mpi4py.collective_objects import list_objects, load_object
from shmem.mpi4py.collective_plan import Plan
from shmem.mpi4py.constants import PROC_NULL
from shmem.mpi4py.packing import Buffer
from shmem.mpi4py.pickling import pickle

# Takes a specification, whether it is written, and the number of directions.
type Parser = Callable[[Any, bool, int], list[Buffer]]

_ALLGATHER = FrameCall("Comm.neighbor_allgather", is_per_peer=True)
_ALLTOALL = FrameCall("Comm.neighbor_alltoall", is_per_peer=True)


def _parse_repeated(spec: Any, writable: bool, count: int) -> list[Buffer]:
    return [parse_buffer(spec, writable)] * count


def _parse_equal(spec: Any, writable: bool, count: int) -> list[Buffer]:
    whole = parse_buffer(spec, writable, count or 1)
    length, datatype = whole.count // (count or 1), whole.datatype
    offsets = (whole.offset + index * length * datatype.extent for index in range(count))
    return [Buffer(whole.memory, offset, length, datatype) for offset in offsets]


def _parse_unequal(spec: Any, writable: bool, count: int) -> list[Buffer]:
    return parse_vector(spec, writable, count).split()


def _build(
    parse_sent: Parser, parse_received: Parser, plan: Plan, sendbuf: Any, recvbuf: Any
) -> None:
    neighbors: list[int] = plan.handle._neighbors  # type: ignore[attr-defined]
    sources = parse_sent(sendbuf, False, len(neighbors))
    targets = parse_received(recvbuf, True, len(neighbors))
    sent: list[list[Buffer]] = [[] for _ in range(plan.comm.size)]
    received: list[list[Buffer]] = [[] for _ in range(plan.comm.size)]
    for direction, rank in enumerate(neighbors):
        if rank != PROC_NULL:
            sent[rank].append(sources[direction])
        if (sender := neighbors[direction ^ 1]) != PROC_NULL:
            received[sender].append(targets[direction ^ 1])
    plan.add_exchange(received, sent)


def _define(name: str, parse_sent: Parser, parse_received: Parser) -> Methods:
    calls = make_calls(f"Neighbor_{name}", partial(_build, parse_sent, parse_received), ALLTOALL)
    return define_exchange(calls, f"As `{name.capitalize()}`, with a block for each neighbor.")


class NeighborCollectives(CollectiveBase):
    _neighbors: list[int]

    Neighbor_allgather, Ineighbor_allgather, Neighbor_allgather_init = _define(
        "allgather", _parse_repeated, _parse_equal
    )
    Neighbor_allgatherv, Ineighbor_allgatherv, Neighbor_allgatherv_init = _define(
        "allgatherv", _parse_repeated, _parse_unequal
    )
    Neighbor_alltoall, Ineighbor_alltoall, Neighbor_alltoall_init = _define(
        "alltoall", _parse_equal, _parse_equal
    )
    Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallv_init = _define(
        "alltoallv", _parse_unequal, _parse_unequal
    )
    Neighbor_alltoallw, Ineighbor_alltoallw, Neighbor_alltoallw_init = _define(
        "alltoallw", parse_vector_w, parse_vector_w
    )

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        """Return a list of each neighbor's `sendobj`, with None where there is no neighbor."""
        return self._shift_frames(_ALLGATHER, [pickle._dump_frame(sendobj)] * len(self._neighbors))

    def neighbor_alltoall(self, sendobj: Iterable[Any]) -> list[Any]:
        """Send an item of `sendobj` to each neighbor, and return a list of theirs."""
        items = list_objects(sendobj, len(self._neighbors))
        return self._shift_frames(_ALLTOALL, list(map(pickle._dump_frame, items)))

    def _shift_frames(self, call: FrameCall, frames: Sequence[Frame]) -> list[Any]:
        neighbors = self._neighbors
        arrived: list[Any] = [None] * len(neighbors)
        for direction, rank in enumerate(neighbors):
            sent: list[Frame] = [b""] * self.size
            if rank != PROC_NULL:
                sent[rank] = frames[direction]
            received = exchange_frames(call, tuple(sent), None, self.team)
            if (sender := neighbors[direction ^ 1]) != PROC_NULL:
                arrived[direction ^ 1] = received[sender]
        return [None if frame is None else load_object(frame) for frame in arrived]
