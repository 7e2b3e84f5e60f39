"""The classification of operations, and the analysis of the memory that they access."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from shmem.collectives.algorithms.presynchronized import has_source
from shmem.collectives.operations import CollectiveOperation
from shmem.compute.operations import Elementwise, KernelLaunch
from shmem.job.job import Job
from shmem.memory.intervals import NONE, AddressRange, RangeMap, get_ranges
from shmem.scheduling.operation import Copy, Operation

LIVE_OUT = sys.maxsize  # the last use of a value that the user may read after the replay


class NodeKind(Enum):
    # Element i of the contiguous output depends only on element i of the contiguous inputs. Each
    # input is the output or is disjoint from it.
    FLAT = auto()
    COLLECTIVE = auto()  # with a fixed count
    LOCAL = auto()  # accesses only its own arrays, and may write only part of them
    FENCE = auto()  # may communicate or access any memory


class Node(NamedTuple):
    operation: Operation
    kind: NodeKind
    reads: tuple[AddressRange, ...]
    writes: tuple[AddressRange, ...]

    @property
    def accesses(self) -> tuple[AddressRange, ...]:
        return self.reads + self.writes

    @property
    def is_local(self) -> bool:
        return self.kind in (NodeKind.FLAT, NodeKind.LOCAL)


class AliasAnalysis:
    """The address ranges of this PE's arrays. Temporaries are numbered in address order."""

    def __init__(self, job: Job, temporaries: Iterable[AddressRange]) -> None:
        layout, base = job.layout, job.segment.address
        self.segment = AddressRange(job.addresses.start, job.addresses.stop)
        self.heap = AddressRange(base + layout.heap(job.pe), base + layout.arena(job.pe))
        self.reachable = AddressRange(self.heap.start, self.heap.start + layout.stride)  # by peers
        self.temporaries = sorted(temporaries)
        self._pinned: set[int | None] = {None}

    def find_temporary(self, span: AddressRange) -> int | None:
        index = bisect_right(self.temporaries, (span.start, LIVE_OUT)) - 1
        return index if index >= 0 and self.temporaries[index].contains(span) else None

    def pin(self, spans: Iterable[AddressRange]) -> None:
        """Prevent the elision of the temporaries that contain `spans`."""
        self._pinned.update(map(self.find_temporary, spans))

    def is_elidable(self, span: AddressRange) -> bool:
        return self.find_temporary(span) not in self._pinned

    def classify(self, operation: Operation) -> Node:
        reads, writes = get_ranges(operation.reads), get_ranges(operation.writes)
        kind = _get_node_kind(operation)
        for span in reads + writes:
            if self.segment.overlaps(span) and not self.reachable.contains(span):
                kind = NodeKind.FENCE  # accessing a view of a peer's heap is RMA
        if kind is NodeKind.FLAT and (not writes or any(map(writes[0].overlaps_partly, reads))):
            kind = NodeKind.LOCAL
        if kind is NodeKind.COLLECTIVE and not get_read_arrays(operation):
            reads = ()
        return Node(operation, kind, reads, writes)

    def substitute(self, node: Node, out: np.ndarray | None, inputs: Sequence) -> Node | None:
        """Return a flat or collective `node` with new operands, or None if they overlap wrongly."""
        operation = node.operation
        if isinstance(operation, CollectiveOperation):
            changed = self.classify(replace(operation, target=out, source=inputs[0]))
            in_place = operation.collective.allows_in_place
            conflicts = AddressRange.overlaps_partly if in_place else AddressRange.overlaps
            if any(starmap(conflicts, product(changed.writes, changed.reads))):
                return None
        else:
            assert out is not None
            changed = self.classify(
                operation.with_arrays(out, inputs)
                if isinstance(operation, Elementwise)
                else Copy(out, inputs[0])
            )
        return changed if changed.kind is node.kind else None

    def find_last_uses(self, nodes: Sequence[Node]) -> list[int]:
        """Return, for each node, the index of the last node that needs its output, or NONE."""
        needed_until = RangeMap()
        uses = [LIVE_OUT] * len(nodes)
        for index, node in reversed(list(enumerate(nodes))):
            reads = node.accesses
            if node.kind in (NodeKind.FLAT, NodeKind.COLLECTIVE):
                reads = node.reads
                if all(map(self.is_elidable, node.writes)):
                    uses[index] = needed_until.get_max(node.writes)
                needed_until.assign(node.writes, NONE)
            if node.kind is not NodeKind.FLAT or uses[index] != NONE:
                for span in filter(self.is_elidable, reads):
                    needed_until.assign([span], max(needed_until.get_max([span]), index))
        return uses


def find_non_temporal_outputs(job: Job, operations: Sequence[Operation]) -> set[int]:
    """Return the ids of the operations whose output is never read, if a replay exceeds the cache.

    Caching such output would only evict data that is read.
    """
    written = {span for operation in operations for span in get_ranges(operation.writes)}
    nbytes = sum(stop - start for start, stop in written)
    if nbytes * len(job.local_pes) < job.tuning.streaming_bytes:
        return set()
    read = RangeMap()
    read.assign((span for operation in operations for span in get_ranges(operation.reads)), 0)
    return {id(each) for each in operations if read.get_max(get_ranges(each.writes)) == NONE}


def _get_node_kind(operation: Operation) -> NodeKind:
    # Compare exact types, since a subclass may have other effects.
    if type(operation) is Copy or type(operation) is Elementwise:
        return NodeKind.FLAT if operation.is_flat else NodeKind.LOCAL
    if type(operation) is KernelLaunch:
        return NodeKind.FENCE if operation.communicates else NodeKind.LOCAL
    if type(operation) is CollectiveOperation:
        return NodeKind.COLLECTIVE
    return NodeKind.FENCE


def get_read_arrays(operation: Operation) -> Sequence[np.ndarray]:
    """Return `operation.reads`, without a collective's source that this PE does not send."""
    if isinstance(operation, CollectiveOperation):
        is_sender = has_source(operation.collective, operation.comm.rank, operation.signature.root)
        return operation.reads if is_sender else ()
    return operation.reads


def get_inputs(operation: Operation) -> list:
    """Return the inputs of a flat or collective `operation`, including scalars and None."""
    if isinstance(operation, Copy | CollectiveOperation):
        return [operation.source]
    assert isinstance(operation, Elementwise)
    return list(operation.inputs)
