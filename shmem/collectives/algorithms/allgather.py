"""Allgather."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.transfer import BlockTransfer


def emit_allgather(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Copy each PE's `source` into block `pe` of every `target`, by pushing or else by pulling."""
    transfer = BlockTransfer(context, arguments, context.all_ranks, context.all_ranks)
    transfer.emit(push=(arguments.target, transfer.emit_push))
