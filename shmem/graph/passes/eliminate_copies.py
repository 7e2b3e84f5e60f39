"""The pass that eliminates copies through temporaries.

It moves a read or a write only past local nodes, so peers cannot observe the change.
"""

from collections.abc import Sequence

import numpy as np

from shmem.graph.passes.analysis import AliasAnalysis, Node, NodeKind, get_inputs
from shmem.memory.intervals import NONE, AddressRange, RangeMap
from shmem.scheduling.operation import Copy


def eliminate_copies(nodes: Sequence[Node], aliases: AliasAnalysis) -> list[Node]:
    nodes = _propagate_copies(nodes, aliases)
    live_nodes = [
        node
        for node, last_use in zip(nodes, aliases.find_last_uses(nodes), strict=True)
        if node.kind is not NodeKind.FLAT or last_use != NONE
    ]
    return _coalesce_copies(live_nodes, aliases)


def _is_flat_copy(node: Node) -> bool:
    return node.kind is NodeKind.FLAT and isinstance(node.operation, Copy)


def _propagate_copies(nodes: Sequence[Node], aliases: AliasAnalysis) -> list[Node]:
    """Rewrite `t = x; f(t)` as `t = x; f(x)`. The copy is dead if nothing else reads `t`."""
    result: list[Node] = []
    writer = RangeMap()
    boundary = NONE  # the latest node that communicates

    def find_original(value: object, reader: Node) -> object:
        if not (isinstance(value, np.ndarray) and value.nbytes):
            return value
        span = AddressRange.of(value)
        index = writer.get_max([span])
        if index <= boundary or not _is_flat_copy(copy := result[index]):
            return value
        (target,), (source,) = copy.writes, copy.operation.reads
        if not (target.contains(span) and aliases.is_elidable(target)):
            return value
        offset = span.start - target.start
        part = source.reshape(-1).view(np.uint8)[offset : offset + value.nbytes]
        if writer.get_max([AddressRange.of(part)]) >= index:
            return value
        # A peer that has left the collective may write to the heap while this PE still reads.
        if reader.kind is NodeKind.COLLECTIVE and aliases.heap.contains(AddressRange.of(part)):
            return value
        return part.view(value.dtype).reshape(value.shape)

    for node in nodes:
        if node.kind in (NodeKind.FLAT, NodeKind.COLLECTIVE):
            inputs = get_inputs(node.operation)
            originals = [find_original(value, node) for value in inputs]
            if any(new is not old for new, old in zip(originals, inputs, strict=True)):
                out = next(iter(node.operation.writes), None)
                node = aliases.substitute(node, out, originals) or node
        if _is_flat_copy(node) and node.reads == node.writes:
            continue
        writer.assign(node.writes, len(result))
        if not node.is_local:
            boundary = len(result)
        result.append(node)
    return result


def _coalesce_copies(nodes: Sequence[Node], aliases: AliasAnalysis) -> list[Node]:
    """Rewrite `t = f(...); x = t` as `x = f(...)` if nothing else reads `t`."""
    last_uses = aliases.find_last_uses(nodes)
    result = dict(enumerate(nodes))
    writer, accessor = RangeMap(), RangeMap()
    boundary = 0

    def redirect_output(index: int, copy: Node) -> Node | None:
        producer = result[index]
        if producer.kind not in (NodeKind.FLAT, NodeKind.COLLECTIVE):
            return None
        if producer.writes != copy.reads or accessor.get_max(copy.accesses) > index:
            return None
        (old,), (target,) = producer.operation.writes, copy.operation.writes
        out = target.reshape(-1).view(old.dtype).reshape(old.shape)
        return aliases.substitute(producer, out, get_inputs(producer.operation))

    for position, node in enumerate(nodes):
        index = writer.get_max(node.reads) if _is_flat_copy(node) else NONE
        is_only_reader = index >= boundary and last_uses[index] == position
        if is_only_reader and (producer := redirect_output(index, node)):
            result[index], last_uses[index] = producer, last_uses[position]
            del result[position]
            position = index
        elif not node.is_local:
            boundary = position
        writer.assign(node.writes, position)
        accessor.assign(node.accesses, position)
    return list(result.values())
