"""Broadcast."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.transfer import BlockTransfer


def emit_broadcast(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Copy the root's `source` into every `target`.

    Direct: each PE pulls `source`, or pushes one slice of it to every `target`.
    """
    plan, tuning, root, nbytes = context.plan, context.tuning, arguments.root, arguments.nbytes

    def emit_push() -> None:
        get_address = context.exchange_addresses(arguments.target, arguments.source)
        offset, slice_bytes = context.get_slices(nbytes)(context.rank)
        source = get_address(root, 1) + offset
        footprint = nbytes * context.size
        remote_footprint = plan.maximum(footprint, context.get_remote_footprint(nbytes))
        with plan.tiles(slice_bytes, tuning.tile) as (start, length):  # reread from cache
            for pe in context.iterate(context.all_ranks):
                target = get_address(pe, 0) + offset + start
                is_own = pe == context.rank
                plan.copy(target, source + start, length, footprint if is_own else remote_footprint)
        context.synchronize()

    def emit_direct() -> None:
        plan.branch([(nbytes, tuning.broadcast_push)], emit_push, transfer.emit_direct)

    transfer = BlockTransfer(context, arguments, [root], context.all_ranks)
    operands = [arguments.target] + ([arguments.source] if context.rank == root else [])
    context.select_protocol(nbytes, tuning.direct, operands, emit_direct, transfer.emit_staged)
