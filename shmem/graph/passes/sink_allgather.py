"""The pass that moves allgathers below the element-wise operations that consume them.

If all PEs run the same operations on the same gathered temporaries, each does the whole team's
work. So `f(allgather(x), allgather(y))` becomes `allgather(f(x, y))`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, groupby, starmap
from typing import NamedTuple

import numpy as np

from shmem.collectives.algorithms.presynchronized import is_small
from shmem.collectives.algorithms.registry import ALLGATHER
from shmem.collectives.operations import CollectiveOperation
from shmem.compute.operations import Elementwise, Scalar
from shmem.graph.passes.analysis import AliasAnalysis, Node, NodeKind, get_inputs
from shmem.graph.passes.dependencies import get_own_block
from shmem.graph.passes.sync_operations import SyncOperation
from shmem.job.communicator import Communicator
from shmem.memory.intervals import AddressRange

_MAX_STEPS = 16  # allgathers, and steps after them


class Expression(NamedTuple):
    """The function that a PE computes of adjacent allgathers. It must be equal on all PEs."""

    n_gathers: int
    # Each step's kernel and inputs: a scalar's bytes, or the index of an earlier gather or step.
    steps: tuple[tuple[str, tuple[bytes | int, ...]], ...]


class RewriteCandidate(NamedTuple):
    expression: Expression
    # Whether a peer may rely on an allgather to order a put to a source or a get of the result.
    needs_barrier: bool


# By the number of the first allgather on its communicator.
Candidates = Mapping[int, RewriteCandidate]


class _Rewrite(NamedTuple):
    start: int  # the index of the first allgather
    candidate: RewriteCandidate
    nodes: list[Node]


class SinkAllgatherPass:
    def __init__(self, nodes: Sequence[Node], aliases: AliasAnalysis) -> None:
        self._nodes, self._aliases = nodes, aliases
        self._last_uses = aliases.find_last_uses(nodes)
        self._rewrites: dict[Communicator, dict[int, _Rewrite]] = defaultdict(dict)
        for comm, number, gathers in self._find_gather_runs():
            if rewrite := self._find_longest_rewrite(gathers):
                self._rewrites[comm][number] = rewrite

    def get_candidates(self, comm: Communicator) -> Candidates:
        return {number: rewrite.candidate for number, rewrite in self._rewrites[comm].items()}

    def apply(self, candidates: Mapping[Communicator, Sequence[Candidates]]) -> list[Node]:
        """Return the nodes after the rewrites on which all PEs agree. `candidates` are by rank."""
        groups, barriers = [[node] for node in self._nodes], []
        for comm, by_rank in candidates.items():
            for number, (start, (expression, _), nodes) in self._rewrites[comm].items():
                peers = [each[number] for each in by_rank if number in each]
                if [peer.expression for peer in peers] == [expression] * len(by_rank):
                    count = expression.n_gathers + len(expression.steps)
                    groups[start : start + count] = [nodes, *([] for _ in range(count - 1))]
                    if any(peer.needs_barrier for peer in peers):
                        barriers.append(start)
        for start in barriers:
            # Insert the sync before preceding flat nodes, so that they can fuse with the new ones.
            index = start
            while index and [node.kind for node in groups[index - 1]] == [NodeKind.FLAT]:
                index -= 1
            groups[index].insert(0, self._aliases.classify(SyncOperation(self._get_call(start))))
        return [node for group in groups for node in group]

    def _get_call(self, index: int) -> CollectiveOperation:
        call = self._nodes[index].operation
        assert isinstance(call, CollectiveOperation)
        return call

    def _find_gather_runs(self) -> Iterator[tuple[Communicator, int, range]]:
        """Yield (comm, first number, node indices) for adjacent allgathers of equal count."""
        numbers: Counter[Communicator | None] = Counter()
        start = 0
        for key, run in groupby(self._nodes, self._get_gather_key):
            comms = [node.operation.comm for node in run]
            if key and len(comms) <= _MAX_STEPS:
                yield key[0], numbers[key[0]], range(start, start + len(comms))
            numbers.update(comms)
            start += len(comms)

    def _get_gather_key(self, node: Node) -> tuple[Communicator, int] | None:
        call = node.operation
        if node.kind is not NodeKind.COLLECTIVE or not isinstance(call, CollectiveOperation):
            return None
        if call.collective is not ALLGATHER or is_small(ALLGATHER, call.nbytes, call.comm.shape):
            return None
        if call.comm.size == 1 or not call.comm.shares_memory:
            return None
        return (call.comm, call.reads[0].size) if self._aliases.is_elidable(*node.writes) else None

    def _find_longest_rewrite(self, gathers: range) -> _Rewrite | None:
        """Rewrite the most nodes after `gathers` that leave only the last one's result live."""
        nodes, size = self._nodes, self._get_call(gathers.start).writes[0].size
        origins = {nodes[index].writes[0]: number for number, index in enumerate(gathers)}
        expression, longest = Expression(len(gathers), ()), None
        for index in range(gathers.stop, min(gathers.stop + _MAX_STEPS, len(nodes))):
            if not (term := _make_term(nodes[index], size, origins)):
                break
            expression = expression._replace(steps=(*expression.steps, term))
            origins[nodes[index].writes[0]] = index - gathers.start
            if max(self._last_uses[gathers.start : index]) <= index:
                longest = self._rewrite(gathers, expression) or longest
        return longest

    def _rewrite(self, gathers: range, expression: Expression) -> _Rewrite | None:
        """Compute on this PE's block, then allgather. Return None if the operands conflict."""
        aliases, calls = self._aliases, [self._get_call(index) for index in gathers]
        nodes = self._nodes[gathers.stop : gathers.stop + len(expression.steps)]
        comm, (out,) = calls[0].comm, nodes[-1].operation.writes
        sources = [AddressRange.of(*call.reads) for call in calls]
        needs_barrier = any(map(aliases.heap.contains, sources[1:]))
        # Peers must be able to read this PE's result block: in `out` or in a gathered temporary.
        buffer = max((call.writes[0] for call in calls), key=lambda array: array.itemsize)
        out_span = AddressRange.of(out)
        if aliases.heap.contains(out_span) and not any(map(out_span.overlaps, sources)):
            buffer, needs_barrier = out, True
        if buffer.itemsize < out.itemsize or AddressRange.of(buffer).overlaps_partly(out_span):
            return None
        if not _are_disjoint(calls, [node.writes[0] for node in nodes[:-1]]):
            return None
        own_bytes = get_own_block(buffer, comm).view(np.uint8)
        block = own_bytes[: out.nbytes // comm.size].view(out.dtype)

        values, rewritten = [call.reads[0].reshape(-1) for call in calls], []
        for node, (_, operands) in zip(nodes, expression.steps, strict=True):
            result = block if node is nodes[-1] else get_own_block(node.operation.writes[0], comm)
            values.append(result)
            inputs = [
                values[origin] if isinstance(origin, int) else scalar
                for origin, scalar in zip(operands, get_inputs(node.operation), strict=True)
            ]
            if not (changed := aliases.substitute(node, result, inputs)):
                return None
            rewritten.append(changed)
        signature, target = replace(calls[0].signature, dtype=out.dtype), out.reshape(-1)
        gather = CollectiveOperation(ALLGATHER, comm, signature, target, block, block.nbytes)
        candidate = RewriteCandidate(expression, needs_barrier)
        return _Rewrite(gathers.start, candidate, [*rewritten, aliases.classify(gather)])


def _are_disjoint(calls: Sequence[CollectiveOperation], results: Sequence[AddressRange]) -> bool:
    """Return whether each temporary is only written whole, and no node writes a source."""
    targets = [AddressRange.of(*call.writes) for call in calls]
    if any(starmap(AddressRange.overlaps_partly, combinations([*targets, *results], 2))):
        return False
    for index, call in enumerate(calls):
        source, written = AddressRange.of(*call.reads), [*targets, *results]
        if source == AddressRange.of(get_own_block(call.writes[0], call.comm)):  # in place
            written = targets[:index] + targets[index + 1 :]
        if any(map(source.overlaps, written)) or not call.reads[0].flags.aligned:
            return False
    return True


def _make_term(
    node: Node, size: int, origins: Mapping[AddressRange, int]
) -> tuple[str, tuple[bytes | int, ...]] | None:
    """Return `node` as an `Expression` step, if it is one function of the gathers on all PEs."""
    operation = node.operation
    if node.kind is not NodeKind.FLAT or operation.writes[0].size != size:
        return None
    if not node.reads or not all(span in origins for span in node.reads):
        return None
    kernel = operation.loops.identity if isinstance(operation, Elementwise) else "copy"
    operands = tuple(
        value.value.tobytes() if isinstance(value, Scalar) else origins[AddressRange.of(value)]
        for value in get_inputs(operation)
    )
    return (kernel, operands) if kernel else None
