"""The dependencies of each collective, which the PEs exchange at the first replay."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmem.collectives.algorithms.presynchronized import is_small, requires_intact_source
from shmem.collectives.algorithms.registry import ALLGATHER
from shmem.collectives.operations import CollectiveOperation
from shmem.graph.passes.analysis import AliasAnalysis, Node, NodeKind
from shmem.job.communicator import Communicator
from shmem.memory.intervals import NONE, AddressRange, RangeMap


class CollectiveInfo(NamedTuple):
    """Collectives are numbered per communicator. NONE stands for no collective."""

    # Offsets in the segment: None if peers cannot access the array, 0 if there is no array.
    source: int | None
    target: int | None
    heap_source: bool
    heap_target: bool
    is_copied: bool  # the source is first copied to that offset
    # The latest collective that...
    follows: int  # must have finished before this one starts
    last_target_writer: int  # writes to the same memory
    gap_writes_source: int  # has its source written by a node in the gap before this collective
    gap_touches_target: int  # has its target accessed by such a node


# None: the collective must run as it was captured.
CollectiveInfos = Sequence[CollectiveInfo | None]


def get_own_block(gathered: np.ndarray, comm: Communicator) -> np.ndarray:
    return gathered.reshape(comm.size, -1)[comm.rank]


class _DependencyTracker:
    """The dependencies among the collectives of one communicator."""

    def __init__(self) -> None:
        self.infos: list[CollectiveInfo | None] = []
        self._sources, self._targets = RangeMap(), RangeMap()
        self._follows = self._gap_writes_source = self._gap_touches_target = NONE

    def add_gap_node(self, node: Node) -> None:
        """Record a `node` that runs between two collectives of the communicator."""
        self._follows = latest = len(self.infos) - 1
        source = self._sources.get_max(node.writes) if node.is_local else latest
        target = self._targets.get_max(node.accesses) if node.is_local else latest
        self._gap_writes_source = max(self._gap_writes_source, source)
        self._gap_touches_target = max(self._gap_touches_target, target)

    def add(self, node: Node, aliases: AliasAnalysis) -> None:
        comm = node.operation.comm
        is_rewritable = node.kind is NodeKind.COLLECTIVE and comm and comm.shares_memory
        info = self._make_info(node, aliases) if is_rewritable else None
        self.infos.append(info)
        self._follows = self._gap_writes_source = self._gap_touches_target = NONE

    def _make_info(self, node: Node, aliases: AliasAnalysis) -> CollectiveInfo:
        call = node.operation
        assert isinstance(call, CollectiveOperation)
        is_packable = is_small(call.collective, call.nbytes, call.comm.shape)
        exposed = node.reads
        source = _get_segment_offset(exposed, call.source, aliases)
        target = _get_segment_offset(node.writes, None, aliases)
        # An allgather copies its own block anyway. In a temporary, peers can read that copy.
        is_copied = (
            source is None
            and not is_packable
            and call.collective is ALLGATHER
            and aliases.find_temporary(node.writes[0]) is not None
        )
        if is_copied:
            exposed += (AddressRange.of(get_own_block(call.writes[0], call.comm)),)
            source = exposed[-1].start - aliases.segment.start
        is_in_place = node.reads == node.writes != ()
        if is_packable and is_in_place and requires_intact_source(call.collective):
            source = None
        last_conflict = max(self._targets.get_max(node.reads), self._sources.get_max(node.writes))
        info = CollectiveInfo(
            source,
            target,
            any(map(aliases.heap.contains, node.reads)),
            any(map(aliases.heap.contains, node.writes)),
            is_copied,
            max(self._follows, last_conflict),
            self._targets.get_max(node.writes),
            self._gap_writes_source,
            self._gap_touches_target,
        )
        self._sources.assign(exposed, len(self.infos))
        self._targets.assign(node.writes, len(self.infos))
        return info


def _get_segment_offset(
    spans: Sequence[AddressRange], array: np.ndarray | None, aliases: AliasAnalysis
) -> int | None:
    if not spans:
        return 0
    # A peer's kernel may read `array` in place of an aligned one.
    is_usable = aliases.reachable.contains(spans[0]) and (array is None or array.flags.aligned)
    return spans[0].start - aliases.segment.start if is_usable else None


def analyze_collectives(
    nodes: Sequence[Node], aliases: AliasAnalysis
) -> dict[Communicator, CollectiveInfos]:
    trackers: dict[Communicator, _DependencyTracker] = defaultdict(_DependencyTracker)
    current = None  # the latest collective's communicator; the others have already seen a fence
    for node in nodes:
        comm = node.operation.comm
        if current and comm is not current:
            trackers[current].add_gap_node(node)
        if comm:
            trackers[comm].add(node, aliases)
            current = comm
    return {comm: tracker.infos for comm, tracker in trackers.items()}
