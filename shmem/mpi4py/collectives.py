"""The collectives of a communicator on buffers."""

import marshal
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.collectives.algorithms.registry import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE_SCATTER,
    REDUCE_TO,
    SCAN,
    SCATTER,
)
from shmem.collectives.frames import FrameCall, exchange_frames
from shmem.mpi4py.buffers import get_array, parse_buffer
from shmem.mpi4py.collective_builders import (
    EXSCAN,
    build_alltoallw,
    build_barrier,
    build_blocks,
    build_reduce_scatter,
    build_vectors,
)
from shmem.mpi4py.collective_calls import (
    CollectiveBase,
    define_barrier,
    define_broadcast,
    define_exchange,
    define_reduction,
    define_rooted,
    define_rooted_reduction,
    make_calls,
    prepare_call,
    run_call,
    start_call,
)
from shmem.mpi4py.collective_objects import ObjectCollectives
from shmem.mpi4py.collective_plan import Call, is_in_place
from shmem.mpi4py.info import INFO_NULL, Info
from shmem.mpi4py.op import SUM, Op
from shmem.mpi4py.request import Prequest, Request, make_request

_REDUCE_SCATTER = make_calls("Reduce_scatter", build_reduce_scatter, REDUCE_SCATTER)
# The two collectives that `build_reduce_scatter` chooses from, as calls for the fast path.
_EQUAL_COUNTS = Call(_REDUCE_SCATTER[0].name, build_blocks, REDUCE_SCATTER)
_UNEQUAL_COUNTS = Call(_REDUCE_SCATTER[0].name, build_blocks, ALLREDUCE)
_COUNT_EXCHANGES = {call: FrameCall(call.name) for call in _REDUCE_SCATTER}


class Collectives(CollectiveBase, ObjectCollectives):
    Barrier, Ibarrier, Barrier_init = define_barrier(
        make_calls("Barrier", build_barrier, BARRIER), "Wait for all ranks."
    )
    barrier = Barrier
    Bcast, Ibcast, Bcast_init = define_broadcast(
        make_calls("Bcast", build_blocks, BROADCAST), "Copy the `buf` of `root` to every rank's."
    )
    Gather, Igather, Gather_init = define_rooted(
        make_calls("Gather", build_blocks, GATHER), "Concatenate every `sendbuf` on `root`."
    )
    Gatherv, Igatherv, Gatherv_init = define_rooted(
        make_calls("Gatherv", build_vectors, GATHER), "As `Gather`, with a count for each rank."
    )
    Scatter, Iscatter, Scatter_init = define_rooted(
        make_calls("Scatter", build_blocks, SCATTER), "Copy block j of `root` to rank j."
    )
    Scatterv, Iscatterv, Scatterv_init = define_rooted(
        make_calls("Scatterv", build_vectors, SCATTER), "As `Scatter`, with a count for each rank."
    )
    Allgather, Iallgather, Allgather_init = define_exchange(
        make_calls("Allgather", build_blocks, ALLGATHER),
        "Concatenate every `sendbuf` on all ranks.",
    )
    Allgatherv, Iallgatherv, Allgatherv_init = define_exchange(
        make_calls("Allgatherv", build_vectors, ALLGATHER),
        "As `Allgather`, with a count for each rank.",
    )
    Alltoall, Ialltoall, Alltoall_init = define_exchange(
        make_calls("Alltoall", build_blocks, ALLTOALL),
        "Copy block j of rank i to block i of rank j.",
    )
    Alltoallv, Ialltoallv, Alltoallv_init = define_exchange(
        make_calls("Alltoallv", build_vectors, ALLTOALL),
        "As `Alltoall`, with a count for each rank.",
    )
    Alltoallw, Ialltoallw, Alltoallw_init = define_exchange(
        make_calls("Alltoallw", build_alltoallw, ALLTOALL),
        "As `Alltoallv`, with a datatype for each rank.",
    )
    Reduce, Ireduce, Reduce_init = define_rooted_reduction(
        make_calls("Reduce", build_blocks, REDUCE_TO), "Reduce every `sendbuf` on `root`."
    )
    Allreduce, Iallreduce, Allreduce_init = define_reduction(
        make_calls("Allreduce", build_blocks, ALLREDUCE), "Reduce every `sendbuf` on all ranks."
    )
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = define_reduction(
        make_calls("Reduce_scatter_block", build_blocks, REDUCE_SCATTER),
        "Reduce every block j on rank j.",
    )
    Scan, Iscan, Scan_init = define_reduction(
        make_calls("Scan", build_blocks, SCAN), "Reduce the `sendbuf` of ranks 0 to j on rank j."
    )
    Exscan, Iexscan, Exscan_init = define_reduction(
        make_calls("Exscan", build_blocks, EXSCAN),
        "As `Scan`, up to rank j - 1. Rank 0 writes nothing.",
    )

    def _add_counts(self, call: Call, sendbuf: Any, recvbuf: Any, counts: Any) -> tuple[Any, Any]:
        """Return the `recvbuf` of `build_reduce_scatter`. Without `counts`, gather them."""
        if counts is None and not is_in_place(sendbuf):
            array = get_array(recvbuf)
            count = parse_buffer(recvbuf, True).count if array is None else array.size
            frame = marshal.dumps(count)
            counts = exchange_frames(_COUNT_EXCHANGES[call], frame, None, self.team, marshal.loads)
        return recvbuf, counts

    def _reduce_scatter_arrays(self, source: Any, target: Any, counts: Any, op: Op) -> bool:
        """Run a valid Reduce_scatter of plain arrays as a fixed-count call, or return False."""
        if type(counts) is not list:
            counts = counts.tolist() if type(counts) is np.ndarray else list(counts or ())
        rank, total = self.rank, sum(counts)
        is_valid = (
            len(counts) == self.size
            and type(total) is int
            and source.size == total
            and target.size == counts[rank]
            and source.dtype is target.dtype
            and source.dtype.names is None
            and target.flags.carray
            and min(counts) >= 0
        )
        if not is_valid:
            return False
        is_equal = counts.count(counts[0]) == len(counts)
        call, result = (
            (_EQUAL_COUNTS, target)
            if is_equal
            else (_UNEQUAL_COUNTS, np.empty(total, source.dtype))
        )
        if not dispatch.run_mpi(call, result, source, op, None, self.team):
            run_call(self, call, source, result, op)
        if not is_equal:
            start = sum(counts[:rank])
            target.ravel()[:] = result[start : start + counts[rank]]
        return True

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> None:
        """Reduce every `sendbuf`, and give rank j the next `recvcounts[j]` items of the result."""
        receiving = self._add_counts(_REDUCE_SCATTER[0], sendbuf, recvbuf, recvcounts)
        source, target = get_array(sendbuf), get_array(recvbuf)
        is_plain = (
            source is not None and target is not None and type(op) is Op and op._constant_name
        )
        if not (is_plain and self._reduce_scatter_arrays(source, target, receiving[1], op)):
            run_call(self, _REDUCE_SCATTER[0], sendbuf, receiving, op)

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> Request:
        """Start a `Reduce_scatter`."""
        receiving = self._add_counts(_REDUCE_SCATTER[1], sendbuf, recvbuf, recvcounts)
        return make_request(start_call(self, _REDUCE_SCATTER[1], sendbuf, receiving, op))

    def Reduce_scatter_init(
        self,
        sendbuf: Any,
        recvbuf: Any,
        recvcounts: Sequence[int] | None = None,
        op: Op = SUM,
        info: Info = INFO_NULL,
    ) -> Prequest:
        """Return a persistent `Reduce_scatter`."""
        receiving = self._add_counts(_REDUCE_SCATTER[2], sendbuf, recvbuf, recvcounts)
        return prepare_call(self, _REDUCE_SCATTER[2], info, sendbuf, receiving, op)
