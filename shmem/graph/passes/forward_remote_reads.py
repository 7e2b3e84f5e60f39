"""The pass that makes consumers read peers' data instead of a gathered temporary.

A PE may delay the closing synchronization of a sync group past its own local nodes, and no source
changes until then. So this pass needs no negotiation beyond that of the group.
"""

from collections.abc import Sequence
from dataclasses import replace

from shmem.collectives.algorithms.presynchronized import has_source
from shmem.collectives.algorithms.registry import ALL_BLOCKS
from shmem.graph.passes.analysis import Node, NodeKind
from shmem.graph.passes.fuse_elementwise import FusedLoop, FusedStep, RemoteSource
from shmem.graph.passes.sync_operations import DataPhase
from shmem.memory.intervals import NONE, AddressRange, RangeMap, get_ranges
from shmem.scheduling.operation import Operation


def forward_remote_reads(
    phases: Sequence[DataPhase], last_uses: Sequence[int], tail: Sequence[Node]
) -> tuple[list[Operation], int]:
    """Return the operations before the closing sync, and how many `tail` nodes they replace.

    `tail` holds the local nodes that follow the group, and `last_uses` are indices into it.
    """
    tail = tail[: _count_nodes_before_sync(phases, tail)]
    candidates: dict[int, RemoteSource] = {}
    owner = RangeMap()
    for number, phase in enumerate(phases):
        targets = get_ranges(phase.writes)
        overlapping = {other for span in targets for other in owner.get_values(span)} - {NONE}
        for other in overlapping:
            candidates.pop(other, None)
        owner.assign(targets, number)
        is_elidable = not overlapping and last_uses[number] < len(tail)
        if is_elidable and (source := _get_remote_source(phase)):
            candidates[number] = source

    for index, node in enumerate(tail):
        for span in node.accesses:
            for number in owner.get_values(span):
                if number in candidates and index <= last_uses[number]:
                    only_reads = node.kind is NodeKind.FLAT and span not in node.writes
                    if not (only_reads and candidates[number].span.contains(span)):
                        del candidates[number]

    operations: list[Operation] = [
        phase for number, phase in enumerate(phases) if number not in candidates
    ]
    node_count = 1 + max([NONE, *(last_uses[number] for number in candidates)])
    for index, node in enumerate(tail[:node_count]):
        sources = {
            span: candidates[number]
            for span in node.reads
            if (number := owner.get_values(span)[0]) in candidates and index <= last_uses[number]
        }
        operations.append(_bind_sources(node.operation, sources) if sources else node.operation)
    return operations, node_count


def _count_nodes_before_sync(phases: Sequence[DataPhase], tail: Sequence[Node]) -> int:
    """Return how many leading `tail` nodes do not conflict with peers' pending accesses."""
    read, written = RangeMap(), RangeMap()
    for phase in phases:
        read.assign(get_ranges(phase.reads), 0)
        if phase.negotiated.pushes:
            written.assign(get_ranges(phase.writes), 0)
    for index, node in enumerate(tail):
        if max(read.get_max(node.writes), written.get_max(node.accesses)) != NONE:
            return index
    return len(tail)


def _get_remote_source(phase: DataPhase) -> RemoteSource | None:
    call, infos = phase.negotiated.call, phase.negotiated.infos
    if call.collective.is_reduction or phase.negotiated.pushes or phase.packed:
        return None
    if call.target is None or not call.nbytes:
        return None
    comm, root = call.comm.shape, call.signature.root
    start = comm.segment.start + comm.rank * call.nbytes * (call.collective.source is ALL_BLOCKS)
    senders = (pe for pe in range(comm.size) if has_source(call.collective, pe, root))
    blocks = [start + (infos[pe].source or 0) for pe in senders]
    return RemoteSource(AddressRange.of(call.target), call.nbytes, blocks, comm.rank)


def _bind_sources(operation: Operation, sources: dict[AddressRange, RemoteSource]) -> FusedLoop:
    loop = operation if isinstance(operation, FusedLoop) else FusedLoop([FusedStep.of(operation)])
    return replace(loop, remote_sources=sources)
