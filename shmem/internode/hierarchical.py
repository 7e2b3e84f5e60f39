"""Collectives in two levels: shared memory within each host, and MPI among the hosts' leaders.

block    what one host contributes: the reduction, or the concatenation, of its members' sources.

A reduction combines the hosts' blocks in host order at every size. MPI's own reductions promise no
order, so MPI only moves the data.
"""

import sys
from collections.abc import Callable, Sequence
from ctypes import sizeof
from dataclasses import dataclass
from functools import partial

from shmem.abi.layout import CACHE_LINE, SyncHeader
from shmem.abi.mpi import Exchange, ExchangeStage
from shmem.collectives.algorithms.allreduce import emit_reduce_to
from shmem.collectives.algorithms.barrier import emit_barrier
from shmem.collectives.algorithms.broadcast import emit_broadcast
from shmem.collectives.algorithms.context import AlgorithmContext, CollectiveArguments
from shmem.collectives.algorithms.gather import emit_gather
from shmem.internode.leaders import BULK_BYTES, LeaderGroup
from shmem.program.builder import Conditions, Value

type Algorithm = Callable[[AlgorithmContext, CollectiveArguments], None]
# Called with the address of each rank's fragment, its offset within a block, and its length.
type Consumer = Callable[[Sequence[Value], Value, Value], None]

_HEADER_BYTES = sizeof(SyncHeader)
_ALIGNMENT = 16  # of every dtype
_MAX_EXCHANGED_BYTES = 128 << 10  # of all hosts' blocks
_MAX_EXCHANGED_BROADCAST_BYTES = 16 << 10  # all hosts send a block, and only the root's counts


def _round_up(nbytes: Value, multiple: int) -> Value:
    return (nbytes + (multiple - 1)) // multiple * multiple


@dataclass
class HierarchicalCall:
    """Emits one call. The context for a step within the host comes from `make_host_context`."""

    context: AlgorithmContext
    arguments: CollectiveArguments
    group: LeaderGroup
    make_host_context: Callable[[], AlgorithmContext]
    start_exchange: int  # see `native.leaders`

    def __post_init__(self) -> None:
        self._plan, self._n_hosts = self.context.plan, len(self.group.hosts)
        self._buffer: int = self.group.blocks.ctypes.data
        self._host_size = max(map(len, self.group.hosts))  # smaller hosts' blocks are padded

    def emit_barrier(self) -> None:
        self._open_call()
        self._run_on_host(emit_barrier)

    def emit_allreduce(self) -> None:
        self._emit_reduction(has_target=True)

    def emit_reduce_to(self) -> None:
        self._emit_reduction(has_target=self.context.rank == self.arguments.root)

    def emit_broadcast(self) -> None:
        arguments, group = self.arguments, self.group
        root_host, root = group.locate(arguments.root)

        def emit_chunk(start: Value, length: Value, is_bulk: bool) -> None:
            block: Value = self._buffer
            if not is_bulk:  # the leader speaks for members that have all entered the call
                self._run_on_host(emit_barrier)
            if root_host == group.index:
                self._run_on_host(emit_broadcast, block, arguments.source + start, length, root)
            if is_bulk:
                self._call_on_leader(group.broadcast, length, root_host)
            else:
                block = self._allgather_blocks(length, is_bulk)[root_host]
            target = arguments.target + start
            if self.context.rank == arguments.root:  # an in-place source may be read-only
                self._plan.copy(target, arguments.source + start, length)
                target = block
            self._run_on_host(emit_broadcast, target, block, length)

        max_small_bytes = min(_MAX_EXCHANGED_BROADCAST_BYTES, _MAX_EXCHANGED_BYTES // self._n_hosts)
        self._emit_chunks(emit_chunk, max_small_bytes, BULK_BYTES)

    def emit_allgather(self) -> None:
        self._emit_gathering(self._copy_blocks)

    def _emit_gathering(self, consume: Consumer, root_host: int | None = None) -> None:
        """Pass all members' sources to `consume`, on every host or only on `root_host`."""
        source, group, host_size = self.arguments.source, self.group, self._host_size

        def emit_chunk(start: Value, length: Value, is_bulk: bool) -> None:
            own_index = group.index if is_bulk else 0
            own_block = self._buffer + _round_up(length * host_size, _ALIGNMENT) * own_index
            self._run_on_host(emit_gather, own_block, source + start, length)
            blocks = self._allgather_blocks(length * host_size, is_bulk, root_host)
            if root_host in (None, group.index):
                end = blocks[-1 if is_bulk else group.index - 1] + length * host_size
                self._run_on_host(emit_broadcast, self._buffer, self._buffer, end - self._buffer)
                consume(self._locate_members(blocks, length), start, length)

        block_count = self._n_hosts * host_size
        self._emit_chunks(emit_chunk, self._get_small_limit(block_count), BULK_BYTES // block_count)

    def _locate_members(self, blocks: Sequence[Value], length: Value) -> list[Value]:
        """Return the address of each rank's `length` bytes, given that of each host's block."""
        addresses = {
            rank: block + length * index
            for block, host in zip(blocks, self.group.hosts, strict=True)
            for index, rank in enumerate(host)
        }
        return [addresses[rank] for rank in self.context.all_ranks]

    def _copy_blocks(self, sources: Sequence[Value], start: Value, length: Value) -> None:
        arguments = self.arguments
        for rank, source in enumerate(sources):
            if not (arguments.skip_own and rank == self.context.rank):
                self._plan.copy(arguments.target + start + arguments.stride * rank, source, length)

    def _emit_reduction(self, has_target: bool) -> None:
        arguments, group = self.arguments, self.group

        def emit_chunk(start: Value, length: Value, is_bulk: bool) -> None:
            block = self._buffer
            self._run_on_host(emit_reduce_to, block, arguments.source + start, length)
            result = target = arguments.target + start if has_target else block
            if is_bulk:
                result = self._reduce_slices(length)
            else:
                blocks = self._allgather_blocks(length, is_bulk)
                if group.is_leader:
                    self.context.reduce(arguments, [target], blocks, length)
            self._run_on_host(emit_broadcast, target, result, length)

        self._emit_chunks(emit_chunk, self._get_small_limit(self._n_hosts), BULK_BYTES // 2)

    def _reduce_slices(self, nbytes: Value) -> Value:
        """Reduce one slice of the blocks on each leader, and return the address of all results."""
        buffer, n_hosts = self._buffer, self._n_hosts
        if self.group.is_leader:
            width = _round_up(nbytes, n_hosts * CACHE_LINE) // n_hosts
            start = width * self.group.index
            self._plan.call(self.group.alltoall, width)
            slices = [buffer + width * (n_hosts + host) for host in range(n_hosts)]
            length = self._plan.minimum(width, nbytes - start)
            self.context.reduce(self.arguments, [buffer + start], slices, length)
            self._plan.call(self.group.allgather, width)
        return buffer

    def _get_small_limit(self, block_count: int) -> int:
        """Two hosts exchange blocks of any size: that is one message each way, the fewest."""
        return sys.maxsize if self._n_hosts == 2 else _MAX_EXCHANGED_BYTES // block_count

    def _emit_chunks(
        self, emit_chunk: Callable[..., None], max_small_bytes: int, max_chunk_bytes: int
    ) -> None:
        """Emit each chunk as an exchange if the call is small, and else as MPI's collectives."""
        plan, nbytes = self._plan, self.arguments.nbytes

        def emit_loop(is_bulk: bool) -> None:
            if is_bulk:
                self._open_call()
            with plan.tiles(nbytes, max_chunk_bytes // CACHE_LINE * CACHE_LINE) as (start, length):
                emit_chunk(start, length, is_bulk)

        is_small: Conditions = [(max_small_bytes, nbytes)] * (max_small_bytes < sys.maxsize)
        plan.branch(is_small, partial(emit_loop, False), partial(emit_loop, True))

    def _open_call(self) -> None:
        """Make the leaders wait until all members have entered the call with one signature."""
        self._run_on_host(emit_barrier)
        self._allgather_blocks(0, is_bulk=False)

    def _allgather_blocks(
        self, nbytes: Value, is_bulk: bool, root_host: int | None = None
    ) -> list[Value]:
        """Give each leader, or at least that of `root_host`, all blocks. Return their addresses."""
        plan, group, hosts = self._plan, self.group, range(self._n_hosts)
        stride = _round_up(nbytes, _ALIGNMENT)
        if is_bulk:
            gather = group.allgather if root_host is None else partial(group.gather, root_host)
            self._call_on_leader(gather, stride)
            return [self._buffer + stride * host for host in hosts]
        stride += _HEADER_BYTES
        if group.is_leader:
            plan.call(self.start_exchange, group.exchange_address, stride)
            stage = plan.load(group.exchange_address + Exchange.stage.offset)
            done = int(ExchangeStage.DONE)
            plan.require([(stage, done), (done, stage)], group.finish_exchange)
        return [self._buffer + stride * ((host - group.index) % len(hosts)) for host in hosts]

    def _call_on_leader(self, function: Callable[..., None], *arguments: Value) -> None:
        if self.group.is_leader:
            self._plan.call(function, *arguments)

    def _run_on_host(
        self,
        algorithm: Algorithm,
        target: Value = 0,
        source: Value = 0,
        nbytes: Value = 0,
        root: int = 0,
    ) -> None:
        """Emit `algorithm` among this host's members. The default root is the leader."""
        if not self.group.host_comm:
            return self._plan.copy(target, source, nbytes)
        reducer = self.arguments.reducer if algorithm is emit_reduce_to else 0
        arguments = CollectiveArguments(target, source, nbytes, nbytes, root, reducer)
        algorithm(self.make_host_context(), arguments)
