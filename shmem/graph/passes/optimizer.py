"""The pass pipeline. A pass changes a collective only if all its PEs allow that."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

from shmem.abi.tuning import MAX_INLINE_BYTES
from shmem.graph.passes.analysis import AliasAnalysis, NodeKind
from shmem.graph.passes.dependencies import CollectiveInfos, analyze_collectives, get_own_block
from shmem.graph.passes.eliminate_copies import eliminate_copies
from shmem.graph.passes.forward_remote_reads import forward_remote_reads
from shmem.graph.passes.fuse_elementwise import fuse_elementwise
from shmem.graph.passes.merge_syncs import SyncGroup, plan_sync_groups
from shmem.graph.passes.sink_allgather import SinkAllgatherPass
from shmem.graph.passes.sync_operations import DataPhase, SyncOperation
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.aliasing import find_file_range
from shmem.memory.intervals import AddressRange, get_ranges
from shmem.scheduling.operation import Copy, Operation

# Returns the given value of each PE of the communicator, by rank.
type Exchange = Callable[[Communicator, Any], Sequence[Any]]


class Optimizer:
    def __init__(
        self,
        job: Job,
        operations: Sequence[Operation],
        temporaries: Iterable[AddressRange],
        enabled: bool,
    ) -> None:
        self._aliases = aliases = AliasAnalysis(job, temporaries)
        nodes = [aliases.classify(operation) for operation in operations]
        is_native = all(node.kind in (NodeKind.FLAT, NodeKind.COLLECTIVE) for node in nodes)
        nbytes = sum(stop - start for node in nodes for start, stop in node.accesses)
        # Whether a replay takes only microseconds, apart from waits for peers.
        self.is_inline = is_native and nbytes <= MAX_INLINE_BYTES
        # The passes distinguish arrays by address, so no file may be mapped twice.
        arrays = (array for each in operations for array in (*each.reads, *each.writes))
        mappings = {file_range[:2] for array in arrays if (file_range := find_file_range(array))}
        if not enabled or len(mappings) > len({file for file, _ in mappings}):
            nodes = [node._replace(kind=NodeKind.FENCE) for node in nodes]
        # A fence may retain a temporary, and access it during another node.
        aliases.pin(span for node in nodes if node.kind is NodeKind.FENCE for span in node.accesses)
        self._nodes = nodes

    def run(self, comms: Sequence[Communicator], exchange: Exchange) -> list[Operation]:
        """Return the optimized operations. Only `exchange` communicates."""
        aliases = self._aliases
        sink = SinkAllgatherPass(eliminate_copies(self._nodes, aliases), aliases)
        nodes = sink.apply({comm: exchange(comm, sink.get_candidates(comm)) for comm in comms})
        self._nodes = fuse_elementwise(nodes, aliases)
        self._last_uses = aliases.find_last_uses(self._nodes)
        infos = analyze_collectives(self._nodes, aliases)
        return self._apply_sync_groups({comm: exchange(comm, infos[comm]) for comm in comms})

    def _apply_sync_groups(
        self, infos: Mapping[Communicator, Sequence[CollectiveInfos]]
    ) -> list[Operation]:
        nodes = self._nodes
        calls: dict[Communicator | None, list[Operation]] = {}
        for node in nodes:
            calls.setdefault(node.operation.comm, []).append(node.operation)
        groups = {comm: plan_sync_groups(calls[comm], infos[comm]) for comm in infos}

        operations: list[Operation] = []
        numbers: Counter[Communicator] = Counter()
        index = 0
        while index < len(nodes):
            operation = nodes[index].operation
            comm = operation.comm
            group = groups[comm].get(numbers[comm]) if comm else None
            if comm:
                numbers[comm] += len(group.collectives) if group else 1
            if group and group.is_rewritten:
                index = self._add_sync_group(operations, group, index)
                continue
            if not (group and group.is_merged):
                operations.append(operation)
            index += 1
        return operations

    def _add_sync_group(self, operations: list[Operation], group: SyncGroup, start: int) -> int:
        """Append `group`, which begins at node `start`. Return the index of the next node."""
        first = group.collectives[0].call
        if group.opens_with_sync:
            operations.append(SyncOperation(first))
        rank = first.comm.rank
        parts = list(zip(group.collectives, group.packed, strict=True))
        packs = [(negotiated.call, packed[rank]) for negotiated, packed in parts if rank in packed]
        packed_bytes = sum(negotiated.staging_bytes for negotiated in group.collectives)
        sync = SyncOperation(first, packs, sorted(set().union(*group.packed)), packed_bytes)
        phases = []
        for negotiated, packed in parts:
            source = negotiated.call.source
            if source is not None and negotiated.infos[rank].is_copied:
                own_block = get_own_block(negotiated.call.writes[0], first.comm)
                operations.append(Copy(own_block, source))
                source = own_block
            phases.append(DataPhase(negotiated, source, packed, sync))
        operations.append(sync)

        stop, nodes = start + len(parts), self._nodes
        local = takewhile(lambda index: index < len(nodes) and nodes[index].is_local, count(stop))
        last_uses = [last_use - stop for last_use in self._last_uses[start:stop]]
        before_sync, node_count = forward_remote_reads(phases, last_uses, [nodes[i] for i in local])
        operations += before_sync
        if group.closes_with_sync and not group.is_merged:
            operations.append(SyncOperation(group.collectives[-1].call))
        return stop + node_count

    def find_unused(self, operations: Sequence[Operation]) -> Iterator[AddressRange]:
        """Yield the ranges at both ends of each temporary that `operations` never access."""
        used: dict[int | None, list[AddressRange]] = {}
        for operation in operations:
            for span in get_ranges((*operation.reads, *operation.writes)):
                used.setdefault(self._aliases.find_temporary(span), []).append(span)
        for number, temporary in enumerate(self._aliases.temporaries):
            if spans := used.get(number):
                yield AddressRange(temporary.start, min(span.start for span in spans))
                yield AddressRange(max(span.stop for span in spans), temporary.stop)
            else:
                yield temporary
