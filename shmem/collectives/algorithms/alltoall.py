"""All-to-all with a fixed count."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.transfer import BlockTransfer


def emit_alltoall(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Copy block j of PE i's `source` into block i of PE j's `target`, by pushing or pulling."""
    ranks = context.all_ranks
    transfer = BlockTransfer(context, arguments, ranks, ranks, per_peer_blocks=True)
    transfer.emit(push=(arguments.target, transfer.emit_push))
