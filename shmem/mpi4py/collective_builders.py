"""How each kind of MPI collective on buffers becomes operations of the runtime.

Data movement compares only byte counts, so the ranks' datatypes may differ. A reduction compares
the type of the elements too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shmem.abi.mpi_collectives import ALL_PEERS, InPlace
from shmem.collectives.algorithms.registry import (
    ALL_BLOCKS,
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    EXCLUSIVE_SCAN,
    GATHER,
    REDUCE_SCATTER,
    REDUCE_TO,
    SCAN,
    SCATTER,
    Collective,
)
from shmem.mpi4py.buffers import parse_buffer, parse_vector, parse_vector_w
from shmem.mpi4py.collective_plan import Packing, Plan, is_in_place
from shmem.mpi4py.constants import IN_PLACE
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.errors import ERR_BUFFER, ERR_COUNT, ERR_TRUNCATE, MPIException
from shmem.mpi4py.handles import parse_integers
from shmem.mpi4py.memory import BYTE_DTYPE
from shmem.mpi4py.op import Op, check_same_items
from shmem.mpi4py.packing import Buffer
from shmem.mpi4py.predefined import BYTE
from shmem.mpi4py.user_operators import Fold
from shmem.scheduling.operation import Operation

EXSCAN = replace(EXCLUSIVE_SCAN)  # only the original gives rank 0 an identity element
_MAX_CACHED_EXTENT = 1 << 20  # see `native.dispatch.buffer_specs`
# A user's operator sees every rank's contribution, so larger ones are gathered in parts.
_USER_OPERATOR_BYTES = 4 << 20
# From this size of all contributions, each rank applies that operator to only a slice of them.
_MIN_SLICED_BYTES = 512 << 10


class _Operands(NamedTuple):
    """As in an MpiBinder. A buffer that this rank does not use has no blocks."""

    in_place: InPlace
    target_blocks: int
    source_blocks: int


def _parse_operands(plan: Plan, sendbuf: Any, recvbuf: Any) -> _Operands:
    pattern = plan.call.pattern
    target_blocks, source_blocks = pattern.get_block_counts(plan.comm.size, plan.is_root)
    if pattern is BROADCAST:
        return _Operands(InPlace.TARGET, 0, 1) if plan.is_root else _Operands(InPlace.SOURCE, 1, 0)
    if pattern is SCATTER and plan.is_root and is_in_place(recvbuf):
        return _Operands(InPlace.TARGET, 0, source_blocks)
    if pattern is not SCATTER and target_blocks and is_in_place(sendbuf):
        needs_copy = not pattern.allows_in_place or pattern is REDUCE_SCATTER
        in_place = InPlace.SOURCE_COPY if needs_copy else InPlace.SOURCE
        return _Operands(in_place, max(target_blocks, source_blocks), 0)
    if (source_blocks and sendbuf is IN_PLACE) or (target_blocks and recvbuf is IN_PLACE):
        detail = f"{plan.call.name}: rank {plan.comm.rank} cannot pass IN_PLACE for that buffer"
        raise plan.handle._make_error(ERR_BUFFER, detail)
    return _Operands(InPlace.NEITHER, target_blocks, source_blocks)


def _allow_fast_path(
    plan: Plan, operation: Operation, operands: _Operands, items: Sequence[Any], **fields: int
) -> None:
    """Set `plan.cache_entry`, unless the datatype of `items`, target and source, needs packing."""
    is_reduction, extents = plan.call.pattern.is_reduction, {}
    for name, each in zip(("target_extent", "source_extent"), items, strict=True):
        if each is not None:
            datatype = each.datatype
            is_whole = datatype._state.is_dense or (is_reduction and datatype.dtype is not None)
            if not (is_whole and 0 < datatype.extent < _MAX_CACHED_EXTENT):
                return
            extents[name] = datatype.extent
    plan.cache_entry = operation, operands._asdict() | extents | fields


def build_barrier(plan: Plan, sendbuf: None, recvbuf: None) -> None:
    plan.cache_entry = plan.add_collective(plan.call.pattern, None, None, 0), {}


def build_blocks(plan: Plan, sendbuf: Any, recvbuf: Any) -> None:
    """Build a fixed-count collective."""
    pattern = plan.call.pattern
    in_place, target_blocks, source_blocks = operands = _parse_operands(plan, sendbuf, recvbuf)
    received = parse_buffer(recvbuf, True, target_blocks) if target_blocks else None
    sent = parse_buffer(sendbuf, False, source_blocks) if source_blocks else None
    if received and sent:
        _check_equal_blocks(plan, received, target_blocks, sent, source_blocks)
    items: Any = sent or received
    count = items.count // (source_blocks or target_blocks)
    reduction = _Reduction(plan, items.datatype) if pattern.is_reduction else None
    nbytes = count * (reduction.item_bytes if reduction else items.datatype.size)

    access = reduction.access if reduction else plan.access
    is_read = in_place != InPlace.NEITHER or pattern is EXSCAN  # which rank 0 does not write
    target: Any = received and access(received, is_read, True)
    source: Any = sent and access(sent)
    own_block = pattern.get_in_place_offset(plan.comm.rank)
    if in_place == InPlace.SOURCE_COPY:
        source = plan.make_private_copy(target)
    elif in_place == InPlace.SOURCE:
        source = target[own_block * nbytes :][:nbytes]
    elif in_place == InPlace.TARGET:
        target = source[-own_block * nbytes :][:nbytes]

    if reduction:
        operation = reduction.add(pattern, target, source, count)
    else:
        operation = plan.add_collective(pattern, target, source, nbytes)
    if operation:
        fields = {"allows_in_place": pattern.allows_in_place, "own_block": own_block}
        _allow_fast_path(plan, operation, operands, (received, sent), **fields)


def _check_equal_blocks(
    plan: Plan, received: Buffer, target_blocks: int, sent: Buffer, source_blocks: int
) -> None:
    if plan.call.pattern.is_reduction:
        return check_same_items(sent, received, sent.count // source_blocks)
    sent_bytes, received_bytes = sent.nbytes // source_blocks, received.nbytes // target_blocks
    if sent_bytes != received_bytes:
        raise plan.handle._make_error(
            ERR_TRUNCATE if sent_bytes > received_bytes else ERR_COUNT,
            f"{plan.call.name}: a rank's block has {sent_bytes} bytes in sendbuf, but "
            f"{received_bytes} bytes in recvbuf",
        )


class _Reduction:
    """The operator of `plan` on items of `datatype`."""

    def __init__(self, plan: Plan, datatype: Datatype) -> None:
        op = Op._check_type(f"{plan.call.name}: op", plan.op)
        self._plan, self._datatype = plan, Datatype(datatype)  # an alias outlives a `Free`
        try:
            self._state = op._get_state()
            self._dtype = None if self._state.function else op._get_dtype(datatype)
        except MPIException as error:
            raise plan.handle._make_error(
                int(error), f"{plan.call.name}: {error._detail}"
            ) from None
        has_pairs = self._dtype is not None and self._dtype.names is not None
        self.access = plan.access_pairs if has_pairs else plan.access
        self.item_bytes: int = datatype.extent if has_pairs else datatype.size

    def add(self, pattern: Collective, target: Any, source: Any, count: int) -> Any:
        """Add a collective with blocks of `count` items. Return it, if it is a single operation."""
        plan, item_bytes = self._plan, self.item_bytes
        if self._dtype is not None:
            nbytes, operator = count * item_bytes, self._state.operator
            return plan.add_collective(pattern, target, source, nbytes, self._dtype, operator)

        size, rank = plan.comm.size, plan.comm.rank
        is_large = count * item_bytes * size >= _MIN_SLICED_BYTES
        if is_large and count >= size > 1 and (pattern is ALLREDUCE or pattern is REDUCE_TO):
            stop, count = self._add_slices(pattern, target, source, count // size), count % size
            target, source = None if target is None else target[stop:], source[stop:]
        gathering = {REDUCE_TO: GATHER, REDUCE_SCATTER: ALLTOALL}.get(pattern, ALLGATHER)
        n_sources = 0 if target is None else {SCAN: rank + 1, EXSCAN: rank}.get(pattern, size)
        step = (
            count
            if gathering is ALLTOALL
            else min(count, _USER_OPERATOR_BYTES // (item_bytes or 1) + 1)
        )
        gathered = None if target is None else plan.allocate_private(size * step * item_bytes)
        for first in range(0, count or 1, step or 1):
            start, nbytes = first * item_bytes, min(step, count - first) * item_bytes
            part = source if gathering is ALLTOALL else source[start : start + nbytes]
            plan.add_collective(gathering, gathered, part, nbytes, operator="user")
            if n_sources and nbytes and gathered is not None:
                sources = gathered[: n_sources * nbytes].reshape(n_sources, nbytes)
                plan.add(Fold(self._state.function, self._datatype, sources))
                result = Buffer(target[start : start + nbytes], 0, nbytes, BYTE)
                plan.add(Packing(result, sources[-1], unpacks=True))
        return None

    def _add_slices(self, pattern: Collective, target: Any, source: Any, count: int) -> int:
        """Reduce a slice of `count` items on each rank. Return the bytes in all slices."""
        plan, nbytes = self._plan, count * self.item_bytes
        size, stop = plan.comm.size, plan.comm.size * nbytes
        slices = np.empty((size, nbytes), BYTE_DTYPE)
        # With no operator in its signature, so that it matches no call of another count.
        plan.add_collective(ALLTOALL, slices.ravel(), source[:stop], nbytes)
        plan.add(Fold(self._state.function, self._datatype, slices))
        gathering = ALLGATHER if pattern is ALLREDUCE else GATHER
        plan.add_collective(
            gathering, None if target is None else target[:stop], slices[-1], nbytes
        )
        return stop


def build_reduce_scatter(plan: Plan, sendbuf: Any, receiving: tuple[Any, list[int]]) -> None:
    """Build a Reduce_scatter. If the counts differ, each rank keeps its part of an allreduce."""
    recvbuf, counts = receiving
    counts, rank = parse_integers(counts, plan.comm.size), plan.comm.rank
    if min(counts) < 0:
        raise plan.handle._make_error(
            ERR_COUNT, f"{plan.call.name}: recvcounts has a negative entry: {counts}"
        )
    received = parse_buffer(recvbuf, True)
    sent = received if is_in_place(sendbuf) else parse_buffer(sendbuf, False)
    if sent.count != sum(counts):
        raise ValueError(f"mismatch in send count {sent.count} and sum(counts) {sum(counts)}")
    if sent is not received:
        check_same_items(sent, received, counts[rank])
    reduction = _Reduction(plan, sent.datatype)
    target = reduction.access(received, sent is received, True)
    source = target if sent is received else reduction.access(sent)
    own_target = target[: counts[rank] * reduction.item_bytes]
    if len(set(counts)) == 1:
        reduction.add(REDUCE_SCATTER, own_target, source, counts[0])
    else:
        whole = np.empty(len(source), BYTE_DTYPE)
        reduction.add(ALLREDUCE, whole, source, sent.count)
        plan.add_copy(
            own_target, whole[sum(counts[:rank]) * reduction.item_bytes :][: len(own_target)]
        )


def build_vectors(plan: Plan, sendbuf: Any, recvbuf: Any) -> None:
    """Build Gatherv, Scatterv, Allgatherv or Alltoallv."""
    pattern, rank, size = plan.call.pattern, plan.comm.rank, plan.comm.size
    in_place, target_blocks, source_blocks = operands = _parse_operands(plan, sendbuf, recvbuf)
    peer = plan.root if pattern.is_rooted else ALL_PEERS
    target_is_vector = bool(target_blocks) and pattern.target is ALL_BLOCKS
    source_is_vector = bool(source_blocks) and pattern.source is ALL_BLOCKS

    def parse(spec: Any, is_used: int, is_vector: bool, writable: bool) -> tuple[Any, Any]:
        """Return what has the specification's datatype, and each rank's block."""
        if not is_used:
            return None, [()] * size
        if is_vector:
            vector = parse_vector(spec, writable, size)
            return vector, [(each,) for each in vector.split()]
        block = (parse_buffer(spec, writable),)
        return block[0], [block if peer in (each, ALL_PEERS) else () for each in range(size)]

    target, received = parse(recvbuf, target_blocks, target_is_vector, True)
    source, sent = parse(sendbuf, source_blocks, source_is_vector, False)
    if in_place == InPlace.SOURCE_COPY:
        sent = received.copy()
    elif in_place == InPlace.SOURCE and peer == ALL_PEERS:
        sent = [received[rank]] * size
    if in_place != InPlace.NEITHER:
        sent[rank] = received[rank] = ()
    fields = {"target_is_vector": target_is_vector, "source_is_vector": source_is_vector}
    operation = plan.add_exchange(received, sent)
    _allow_fast_path(plan, operation, operands, (target, source), peer=peer, **fields)


def build_alltoallw(plan: Plan, sendbuf: Any, recvbuf: Any) -> None:
    received = [(each,) for each in parse_vector_w(recvbuf, True, plan.comm.size)]
    if is_in_place(sendbuf):
        plan.add_exchange(received, received)
    else:
        plan.add_exchange(
            received, [(each,) for each in parse_vector_w(sendbuf, False, plan.comm.size)]
        )
