"""The data phase of most collectives: the receivers read the senders' blocks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from shmem.abi.layout import INLINE_BYTES
from shmem.collectives.algorithms.cma import CmaCopier, try_cma
from shmem.collectives.algorithms.context import (
    AlgorithmContext,
    CollectiveArguments,
    PushProtocol,
    StagingLookup,
)
from shmem.job.tuning import NEVER
from shmem.program.builder import Block, Label, Value

# Called with a lookup of each sender's fragment, its offset within a block, and its length.
type Consumer = Callable[[StagingLookup, Value, Value], None]


@dataclass(frozen=True)
class BlockTransfer:
    """By default a receiver reduces the senders' blocks if there is a reducer, else copies them."""

    context: AlgorithmContext
    arguments: CollectiveArguments
    senders: Sequence[int]  # one rank, or all
    receivers: Sequence[int]
    per_peer_blocks: bool = False  # a source has one block per receiver, not one for all
    consumer: Consumer | None = None
    is_prefix: bool = False  # a PE sends only to the higher ranks

    def emit(self, push: PushProtocol | None = None, direct: Block | None = None) -> None:
        context = self.context
        operands = [self.arguments.source] if context.rank in self.senders else []
        threshold = context.tuning.direct // self._fragment_count
        context.peers_assume_direct = len(self.senders) < context.size
        protocols = direct or self.emit_direct, self.emit_staged, push
        context.select_protocol(self.arguments.nbytes, threshold, operands, *protocols)

    @property
    def _fragment_count(self) -> int:
        return max(self.context.size - 1, 1) if self.per_peer_blocks else 1

    @property
    def _is_one_way(self) -> bool:
        """Whether no two PEs send to each other."""
        return self.is_prefix or min(len(self.senders), len(self.receivers)) == 1

    @property
    def _own_senders(self) -> Sequence[int]:
        if self.is_prefix:
            return range(self.context.rank + 1)
        return self.senders if self.context.rank in self.receivers else ()

    @property
    def _own_receivers(self) -> Sequence[int]:
        if self.is_prefix:
            return range(self.context.rank, self.context.size)
        return self.receivers if self.context.rank in self.senders else ()

    def _locate_source(self, source: Value, receiver: Value) -> Value:
        if not self.per_peer_blocks:
            return source
        return self.context.plan.multiply_add(self.arguments.stride, receiver, source)

    def _locate_target(self, target: Value, sender: Value) -> Value:
        if len(self.senders) == 1:
            return target
        return self.context.plan.multiply_add(self.arguments.stride, sender, target)

    def _get_footprint(self) -> Value:
        """Return the bytes that all PEs write, or in a reduction read."""
        return self.arguments.nbytes * (len(self.senders) * len(self.receivers))

    def emit_direct(self) -> None:
        context, arguments = self.context, self.arguments
        get_source = context.exchange_addresses(arguments.source)
        self.consume(
            lambda pe: self._locate_source(get_source(pe, 0), context.rank), 0, arguments.nbytes
        )
        context.synchronize()

    def emit_push(self) -> None:
        """Write this PE's blocks into the receivers' targets. It does not use `consumer`."""
        context, arguments, plan = self.context, self.arguments, self.context.plan
        get_target = context.exchange_addresses(arguments.target)
        footprint = self._get_footprint()
        remote_footprint = plan.maximum(footprint, context.get_remote_footprint(arguments.nbytes))
        # A block for all receivers is copied tile by tile, so that it is reread from the cache.
        tiles = plan.tiles(arguments.nbytes, context.tuning.tile)
        whole = nullcontext((0, arguments.nbytes))
        with whole if self.per_peer_blocks else tiles as (start, length):
            source, offset = arguments.source + start, self._locate_target(start, context.rank)
            for pe in context.iterate(self.receivers, arguments.skip_own):
                addresses = get_target(pe, 0) + offset, self._locate_source(source, pe)
                plan.copy(*addresses, length, footprint if pe == context.rank else remote_footprint)
        context.synchronize()

    def emit_staged(self) -> None:
        context, tuning, nbytes = self.context, self.context.tuning, self.arguments.nbytes
        runs_ahead = self._is_one_way and context.may_run_ahead
        capacity = context.staging_capacity
        if runs_ahead:  # only where no member can select another protocol
            capacity = min(capacity, tuning.direct, tuning.get_sliced_threshold(context.size))
        elif context.size == 2:  # swap buffers are faster, beyond the flag's cache line
            capacity = INLINE_BYTES

        def emit_tiny() -> None:
            lag = context.get_run_ahead_lag() if runs_ahead else 0
            self._stage_tile(context.get_staging(), 0, nbytes, lag)

        fits_staging = capacity // self._fragment_count, nbytes
        context.plan.branch([fits_staging], emit_tiny, self._emit_large)

    def _emit_large(self) -> None:
        context, plan, nbytes = self.context, self.context.plan, self.arguments.nbytes
        fragment_size, done = context.get_fragment_size(self._fragment_count), Label()
        if (threshold := self._get_cma_threshold()) < NEVER:
            try_cma(context, [(nbytes, threshold)], self._emit_cma, done)

        def emit_tiles() -> None:
            # Streaming would defeat swap buffers.
            footprint = context.get_remote_footprint(nbytes) if context.size > 2 else 0
            with plan.tiles(nbytes, context.balance_tiles(nbytes, fragment_size)) as (
                start,
                length,
            ):
                self._stage_tile(context.get_payloads(), start, length, 0, footprint)

        def emit_pipeline() -> None:
            footprint = context.get_remote_footprint(nbytes)
            for step in context.pipeline(nbytes, chunk, self._fragment_count):
                self._stage_tile(*step, footprint)

        chunk = context.tuning.chunk
        is_pipelined = self._is_one_way and context.services and 2 * chunk <= fragment_size
        is_long = (nbytes, context.tuning.pipelined + 1) if is_pipelined else (0, 1)
        plan.branch([is_long], emit_pipeline, emit_tiles)
        plan.bind_label(done)

    def _get_cma_threshold(self) -> int:
        """Return the block size from which one copy by the kernel is faster than two."""
        tuning, size = self.context.tuning, self.context.size
        if self.arguments.reducer or size == 1:
            return NEVER
        if not self._is_one_way:
            return tuning.get_cma_threshold(size) if self.per_peer_blocks else tuning.exchange_cma
        if size == 2:
            return tuning.one_way_cma
        # Staging leaves a root with all the copying, except in a broadcast.
        return tuning.rooted_cma if self.per_peer_blocks or len(self.receivers) == 1 else NEVER

    def _emit_cma(self, own_pid: int, copy: CmaCopier) -> None:
        """A receiver reads the start of each block, while its sender writes the rest."""
        context, arguments, rank = self.context, self.arguments, self.context.rank
        target, source, nbytes = arguments.target, arguments.source, arguments.nbytes
        get_word = context.exchange_words(own_pid, target, source)
        is_gather = len(self.receivers) == 1
        is_broadcast = len(self.senders) == 1 and not self.per_peer_blocks
        read_bytes = context.get_slices(nbytes)(1)[0] if is_broadcast else nbytes
        read_bytes = 0 if is_gather else context.plan.minimum(read_bytes, nbytes)
        for pe in context.iterate_peers(self._own_receivers if is_gather or is_broadcast else ()):
            remote = self._locate_target(get_word(pe, 1), rank) + read_bytes
            copy(get_word(pe, 0), remote, source + read_bytes, nbytes - read_bytes, True)
        for pe in context.iterate(self._own_senders, arguments.skip_own):
            local = self._locate_target(target, pe)
            if pe == rank:
                own_block = self._locate_source(source, rank)
                context.plan.copy(local, own_block, nbytes, self._get_footprint())
            elif not is_gather:
                remote = self._locate_source(get_word(pe, 2), rank)
                copy(get_word(pe, 0), local, remote, read_bytes, False)

    def _stage_tile(
        self, payloads: StagingLookup, start: Value, length: Value, lag: Value, footprint: Value = 0
    ) -> None:
        context, plan, rank = self.context, self.context.plan, self.context.rank

        def locate(sender: Value, receiver: Value) -> Value:
            if not self.per_peer_blocks:
                return payloads(sender)
            return plan.multiply_add(
                length, context.get_peer_index(sender, receiver), payloads(sender)
            )

        source, readers = self.arguments.source + start, self._own_receivers
        fragments = readers if self.per_peer_blocks else context.get_peers(readers[:2])[:1]
        for pe in context.iterate_peers(fragments):
            plan.copy(locate(rank, pe), self._locate_source(source, pe), length, footprint)
        context.declare_readers(readers, lambda pe: (locate(rank, pe), length))
        is_sole_receiver = list(self.receivers[:2]) == [rank]
        context.synchronize_with(self._own_senders, 0 if is_sole_receiver else lag)
        self.consume(
            lambda pe: self._locate_source(source, rank) if pe == rank else locate(pe, rank),
            start,
            length,
        )

    def consume(self, fragments: StagingLookup, start: Value, length: Value) -> None:
        context, arguments = self.context, self.arguments
        if not self._own_senders:
            return
        if self.consumer:
            self.consumer(fragments, start, length)
        elif arguments.reducer:
            self.reduce_fragments(fragments, start, length, self.senders)
        else:
            target, footprint = arguments.target + start, self._get_footprint()
            for pe in context.iterate(self.senders, arguments.skip_own):
                context.plan.copy(self._locate_target(target, pe), fragments(pe), length, footprint)

    def reduce_fragments(
        self, fragments: StagingLookup, start: Value, length: Value, senders: Sequence[int]
    ) -> None:
        """Reduce the fragments of `senders`, in rank order, into `target`."""
        sources, target = self.context.map_ranks(fragments, senders), self.arguments.target + start
        self.context.reduce(self.arguments, [target], sources, length, self._get_footprint())
