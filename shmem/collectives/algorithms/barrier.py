"""Barrier."""

from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments


def emit_barrier(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    """Wait until all PEs have entered the barrier."""
    context.synchronize()
