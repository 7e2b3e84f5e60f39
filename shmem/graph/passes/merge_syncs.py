"""The pass that merges synchronizations. All PEs derive the same groups from the same infos.

A sync group is a run of independent collectives that share one synchronization:

    [opening sync]  pack  sync  data phase of each collective  [closing sync]

Sources are read in place, or packed into the staging buffer. A program may rely on any collective
as a barrier for its puts and gets, so a group has the optional syncs whenever a peer could
otherwise observe that a heap array is read too early or written too late.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from shmem.abi.layout import WORD, round_up
from shmem.collectives.algorithms.presynchronized import (
    can_push,
    get_source_bytes,
    has_source,
    is_small,
    requires_intact_source,
)
from shmem.collectives.algorithms.registry import BARRIER
from shmem.collectives.operations import CollectiveOperation
from shmem.graph.passes.dependencies import CollectiveInfo, CollectiveInfos
from shmem.scheduling.operation import Operation

_MAX_COLLECTIVES = 256


class NegotiatedCall(NamedTuple):
    """A collective that every PE allows to be rewritten."""

    number: int
    call: CollectiveOperation
    infos: Sequence[CollectiveInfo]  # by rank

    @property
    def is_small(self) -> bool:
        return is_small(self.call.collective, self.call.nbytes, self.call.comm.shape)

    @property
    def pushes(self) -> bool:
        """Whether the PEs write each other's targets."""
        collective = self.call.collective
        if self.is_small or not can_push(collective):
            return False
        if requires_intact_source(collective):
            return all(info.target is not None for info in self.infos)
        # Prefer to pull into a temporary, since its consumers may then read the peers directly.
        # As in a broadcast, a source is often part of its PE's result, which a pull would evict.
        tuning = self.call.comm.shape.tuning
        is_large = self.call.nbytes >= min(tuning.push, tuning.broadcast_push)
        return is_large and all(info.heap_target for info in self.infos)

    @property
    def is_groupable(self) -> bool:
        if self.is_small:
            return self.call.collective is not BARRIER
        is_reachable = all(info.source is not None for info in self.infos)
        return is_reachable and (self.pushes or not requires_intact_source(self.call.collective))

    @property
    def staging_bytes(self) -> int:
        """The size of its packed source in the staging buffer."""
        call = self.call
        nbytes = get_source_bytes(call.collective, call.nbytes, call.comm.size)
        return round_up(nbytes, WORD) if self.is_small else 0


@dataclass
class SyncGroup:
    collectives: Sequence[NegotiatedCall]
    # For each collective, the staging offset of the source on each rank that packs it.
    packed: Sequence[dict[int, int]] = ()
    opens_with_sync: bool = False
    closes_with_sync: bool = False
    is_merged: bool = False  # the next collective's first sync replaces its last

    @property
    def is_rewritten(self) -> bool:
        """False for a single collective that runs as captured."""
        return bool(self.packed)

    @property
    def copies(self) -> bool:
        infos = (info for negotiated in self.collectives for info in negotiated.infos)
        return self.is_rewritten and any(info.is_copied for info in infos)

    @property
    def synchronizes_first(self) -> bool:
        if not self.is_rewritten:
            return self.collectives[0].call.collective is BARRIER
        return self.opens_with_sync or not (any(self.packed) or self.copies)


def plan_sync_groups(
    calls: Sequence[Operation], infos: Sequence[CollectiveInfos]
) -> dict[int, SyncGroup]:
    """Return a communicator's groups by their first collective's number. `infos` are by rank."""
    negotiated = []
    for number, (call, *call_infos) in enumerate(zip(calls, *infos, strict=True)):
        if all(call_infos):
            assert isinstance(call, CollectiveOperation)
            negotiated.append(NegotiatedCall(number, call, call_infos))
    groups = [group for run in _find_independent_runs(negotiated) for group in _make_groups(run)]
    for group, following in pairwise(groups):
        group.is_merged = _can_merge(group, following)
    return {group.collectives[0].number: group for group in groups}


def _find_independent_runs(collectives: Sequence[NegotiatedCall]) -> Iterator[list[NegotiatedCall]]:
    run: list[NegotiatedCall] = []
    free_bytes, all_small = 0, True
    for negotiated in collectives:
        free_bytes -= negotiated.staging_bytes
        all_small &= negotiated.is_small
        if not (run and free_bytes >= 0 and _can_join(run, negotiated, all_small)):
            if run:
                yield run
            run, all_small = [], negotiated.is_small
            free_bytes = negotiated.call.comm.shape.tuning.tile - negotiated.staging_bytes
        run.append(negotiated)
    if run:
        yield run


def _can_join(run: Sequence[NegotiatedCall], negotiated: NegotiatedCall, all_small: bool) -> bool:
    first = run[0].number
    # Small collectives write only their own PE's targets, in order, so the targets may overlap.
    return (
        negotiated.number == first + len(run) < first + _MAX_COLLECTIVES
        and negotiated.is_groupable
        and run[0].is_groupable
        and all(info.follows < first for info in negotiated.infos)
        and (all_small or all(info.last_target_writer < first for info in negotiated.infos))
    )


def _make_groups(run: Sequence[NegotiatedCall]) -> list[SyncGroup]:
    as_captured = [SyncGroup([negotiated]) for negotiated in run]
    all_small = all(negotiated.is_small for negotiated in run)
    if not run[0].is_groupable or (all_small and len(run) == 1):
        return as_captured
    closes_with_sync = (
        not all_small
        or any(info.heap_source for negotiated in run for info in negotiated.infos)
        or any(info.heap_target for negotiated in run[:-1] for info in negotiated.infos)
    )
    packed = _assign_offsets(run, packs_all=not closes_with_sync)
    opens_with_sync = any(
        negotiated.infos[rank].heap_source
        for negotiated, ranks in zip(run[1:], packed[1:], strict=True)
        for rank in ranks
    )
    if all_small and 1 + opens_with_sync + closes_with_sync > len(run):
        return as_captured
    return [SyncGroup(run, packed, opens_with_sync, closes_with_sync)]


def _assign_offsets(run: Sequence[NegotiatedCall], packs_all: bool) -> list[dict[int, int]]:
    used_bytes = [0] * len(run[0].infos)
    packed = []
    for negotiated in run:
        call, nbytes, offsets = negotiated.call, negotiated.staging_bytes, {}
        for rank, info in enumerate(negotiated.infos):
            is_sender = has_source(call.collective, rank, call.signature.root)
            if is_sender and (packs_all or info.source is None):
                offsets[rank] = used_bytes[rank]
                used_bytes[rank] += nbytes
        packed.append(offsets)
    return packed


def _can_merge(group: SyncGroup, following: SyncGroup) -> bool:
    """Return whether the first sync of `following` can replace the last sync of `group`."""
    first, next_call = group.collectives[0].number, following.collectives[0]
    if next_call.number != first + len(group.collectives):
        return False
    if group.collectives[0].call.collective is BARRIER:
        is_adjacent = all(info.follows < first for info in next_call.infos)
        return is_adjacent and following.synchronizes_first
    is_source_written = any(info.gap_writes_source >= first for info in next_call.infos)
    if is_source_written or not group.closes_with_sync:
        return False
    if any(negotiated.pushes for negotiated in group.collectives):
        is_untouched = all(info.gap_touches_target < first for info in next_call.infos)
        return is_untouched and following.synchronizes_first
    return following.synchronizes_first or not following.copies
