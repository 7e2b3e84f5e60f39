"""The fixed-count collectives: the algorithm and the operand shapes of each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from shmem.collectives.algorithms.allgather import emit_allgather
from shmem.collectives.algorithms.allreduce import emit_allreduce, emit_reduce_to
from shmem.collectives.algorithms.alltoall import emit_alltoall
from shmem.collectives.algorithms.barrier import emit_barrier
from shmem.collectives.algorithms.broadcast import emit_broadcast
from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.gather import emit_gather
from shmem.collectives.algorithms.reduce_scatter import emit_reduce_scatter
from shmem.collectives.algorithms.scan import emit_exclusive_scan, emit_scan
from shmem.collectives.algorithms.scatter import emit_scatter


class BufferExtent(Enum):
    """The number of blocks in an operand."""

    NOTHING = auto()
    ONE_BLOCK = auto()
    ALL_BLOCKS = auto()


NOTHING, ONE_BLOCK, ALL_BLOCKS = BufferExtent


@dataclass(frozen=True, eq=False)
class Collective:
    name: str
    default_algorithm: Callable[[AlgorithmContext, CollectiveArguments], None]
    target: BufferExtent
    source: BufferExtent
    is_reduction: bool = False
    is_rooted: bool = False
    root_only: str | None = None  # the operand that only the root uses: "target" or "source"
    # Whether a PE's own block of the source may be its own block of the target.
    allows_in_place: bool = True

    def algorithm(self, context: AlgorithmContext, arguments: CollectiveArguments) -> None:
        context.emit_algorithm(self.name, self.default_algorithm, arguments)

    def get_block_counts(self, size: int, is_root: bool) -> tuple[int, int]:
        """Return the number of blocks in this PE's target and source."""
        count = {NOTHING: 0, ONE_BLOCK: 1, ALL_BLOCKS: size}
        unused = None if is_root else self.root_only
        return (
            0 if unused == "target" else count[self.target],
            0 if unused == "source" else count[self.source],
        )

    def get_in_place_offset(self, rank: int) -> int:
        """Return the offset in blocks from the target to the source of an in-place call."""
        return rank * ((self.target is ALL_BLOCKS) - (self.source is ALL_BLOCKS))


BARRIER = Collective("barrier", emit_barrier, NOTHING, NOTHING)
ALLGATHER = Collective("allgather", emit_allgather, ALL_BLOCKS, ONE_BLOCK)
ALLTOALL = Collective("alltoall", emit_alltoall, ALL_BLOCKS, ALL_BLOCKS, allows_in_place=False)
BROADCAST = Collective("broadcast", emit_broadcast, ONE_BLOCK, ONE_BLOCK, is_rooted=True)
GATHER = Collective(
    "gather", emit_gather, ALL_BLOCKS, ONE_BLOCK, is_rooted=True, root_only="target"
)
SCATTER = Collective(
    "scatter", emit_scatter, ONE_BLOCK, ALL_BLOCKS, is_rooted=True, root_only="source"
)
ALLREDUCE = Collective("allreduce", emit_allreduce, ONE_BLOCK, ONE_BLOCK, is_reduction=True)
REDUCE_SCATTER = Collective(
    "reduce_scatter", emit_reduce_scatter, ONE_BLOCK, ALL_BLOCKS, is_reduction=True
)
REDUCE_TO = replace(
    ALLREDUCE,
    name="reduce_to",
    default_algorithm=emit_reduce_to,
    is_rooted=True,
    root_only="target",
)
SCAN = Collective("scan", emit_scan, ONE_BLOCK, ONE_BLOCK, is_reduction=True, allows_in_place=False)
EXCLUSIVE_SCAN = replace(SCAN, name="exclusive scan", default_algorithm=emit_exclusive_scan)
