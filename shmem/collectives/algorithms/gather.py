"""Gather."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.transfer import BlockTransfer
from shmem.job.tuning import NEVER


def emit_gather(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Copy each PE's `source` into block `pe` of the root's `target`.

    Direct: the root pulls every block, or each PE pushes a large one into a target in the heap.
    """
    plan, root, nbytes = context.plan, arguments.root, arguments.nbytes
    transfer = BlockTransfer(context, arguments, context.all_ranks, [root])

    def emit_large() -> None:
        # Only the root knows its target and its stride.
        own_blocks = arguments.target, arguments.target + arguments.stride
        get_address = context.exchange_addresses(arguments.source, *own_blocks)
        target = get_address(root, 1)

        def emit_push() -> None:
            footprint = nbytes * context.size
            if context.rank != root:
                footprint = plan.maximum(footprint, context.get_remote_footprint(nbytes))
            elif arguments.skip_own:
                return
            block = plan.multiply_add(get_address(root, 2) - target, context.rank, target)
            plan.copy(block, arguments.source, nbytes, footprint)

        def emit_pull() -> None:
            transfer.consume(lambda pe: get_address(pe, 0), 0, nbytes)

        plan.branch(context.is_in_segment(target), emit_push, emit_pull)
        context.synchronize()

    def emit_direct() -> None:
        threshold = context.tuning.gather_push
        is_large = (nbytes, threshold) if threshold < NEVER else (0, 1)
        plan.branch([is_large], emit_large, transfer.emit_direct)

    transfer.emit(direct=emit_direct)
