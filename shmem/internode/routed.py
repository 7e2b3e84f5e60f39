"""The two-level forms of the collectives that are staged among few hosts.

Staging sends a message from each member to each other host, and extends each sender's replica. Here
only leaders send, through a buffer of fixed size. Reductions stay in rank order, as on one host.
"""

from collections.abc import Callable, Sequence
from functools import partial

from shmem.abi.layout import CACHE_LINE
from shmem.collectives.algorithms.broadcast import emit_broadcast
from shmem.collectives.algorithms.gather import emit_gather
from shmem.collectives.algorithms.scan import emit_identity
from shmem.collectives.algorithms.scatter import emit_scatter
from shmem.internode.hierarchical import Consumer, HierarchicalCall
from shmem.internode.leaders import BULK_BYTES, LeaderGroup
from shmem.program.builder import Value

MIN_ROUTED_HOSTS = 8
_NEVER_SMALL = -1


class RoutedCall(HierarchicalCall):
    def emit_gather(self) -> None:
        root = self.arguments.root
        consume = self._copy_blocks if self.context.rank == root else lambda *_: None
        self._emit_gathering(consume, self.group.locate(root)[0])

    def emit_scan(self) -> None:
        self._emit_gathering(partial(self._reduce_blocks, self.context.rank + 1))

    def emit_exclusive_scan(self) -> None:
        self._emit_gathering(partial(self._reduce_blocks, self.context.rank))
        emit_identity(self.context, self.arguments)

    def emit_scatter(self) -> None:
        arguments, group, buffer = self.arguments, self.group, self._buffer
        root_host, root = group.locate(arguments.root)

        def emit_chunk(start: Value, length: Value, is_bulk: bool) -> None:
            stride, target = length * self._host_size, arguments.target + start
            if self.context.rank == arguments.root:
                self._pack_row(buffer, start, length)
                if arguments.skip_own:
                    target = buffer + BULK_BYTES
            if root_host == group.index:
                self._run_on_host(emit_broadcast, buffer, buffer, stride * self._n_hosts, root)
            self._call_on_leader(group.scatter, root_host, stride)
            self._run_on_host(emit_scatter, target, buffer + stride * group.index, length)

        self._emit_chunks(emit_chunk, _NEVER_SMALL, BULK_BYTES // (self._n_hosts * self._host_size))

    def emit_alltoall(self) -> None:
        self._emit_transposition(self._copy_blocks)

    def emit_reduce_scatter(self) -> None:
        self._emit_transposition(partial(self._reduce_blocks, self.context.size))

    def _emit_transposition(self, consume: Consumer) -> None:
        """Pass each member's block for this one to `consume`."""
        rows, own_row = self._buffer, self._buffer + BULK_BYTES

        def emit_chunk(start: Value, length: Value, is_bulk: bool) -> None:
            row_bytes = length * (self._n_hosts * self._host_size)
            sources = self._pack_row(own_row, start, length)
            self._run_on_host(emit_gather, rows, own_row, row_bytes)
            self._call_on_leader(self.group.transpose_rows, self._host_size, length)
            self._run_on_host(emit_scatter, own_row, rows, row_bytes)
            consume(sources, start, length)

        self._emit_chunks(emit_chunk, _NEVER_SMALL, _get_max_transposed_bytes(self.group))

    def _pack_row(self, row: Value, start: Value, length: Value) -> list[Value]:
        """Copy a fragment of each block of the source to `row`, and return their addresses."""
        blocks = [row + length * (self._host_size * host) for host in range(self._n_hosts)]
        fragments, arguments = self._locate_members(blocks, length), self.arguments
        for rank, fragment in enumerate(fragments):
            self._plan.copy(fragment, arguments.source + start + arguments.stride * rank, length)
        return fragments

    def _reduce_blocks(
        self, source_count: int, sources: Sequence[Value], start: Value, length: Value
    ) -> None:
        if source_count:
            targets = [self.arguments.target + start]
            self.context.reduce(self.arguments, targets, sources[:source_count], length)


def _get_max_transposed_bytes(group: LeaderGroup) -> int:
    """Return the size of a fragment, such that the rows of a host fill half of the buffer."""
    return BULK_BYTES // 2 // (len(group.hosts) * max(map(len, group.hosts)) ** 2)


def find_algorithm(
    name: str, group: LeaderGroup, is_associative: bool
) -> Callable[[RoutedCall], None] | None:
    """Return the two-level form of the collective `name`, or None if it is to be staged."""
    if name in ("allreduce", "reduce_to"):
        # Averages and half types divide or round once, so they need every source unreduced.
        has_two_levels = is_associative
    else:
        has_two_levels = name in ("barrier", "broadcast", "allgather") or (
            len(group.hosts) >= MIN_ROUTED_HOSTS and _get_max_transposed_bytes(group) >= CACHE_LINE
        )
    return getattr(RoutedCall, f"emit_{name.replace(' ', '_')}") if has_two_levels else None
