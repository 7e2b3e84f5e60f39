"""The operands and the primitives of all algorithms, which use these terms:

block           the data that one PE sends to, or receives from, one other PE.
staging buffer  a small buffer that its owner fills before a synchronization, and that its peers
                may read between that synchronization and the next.
tile buffer     the same, for up to a tile.
staged          the protocol that copies one tile per synchronization through those buffers. It
                takes any array. Peers never access the operands, so it needs no closing sync.
direct          the protocol in which peers access heap operands in place, between an opening sync
                (the arrays are ready) and a closing sync (they may be reused).
push            a direct protocol in which each PE writes its blocks into its peers' targets.
CMA             the kernel copies between private memories. If that fails, the blocks are staged.
lag             the number of its latest synchronizations that a PE need not see complete.

A call writes no data from a PE before that PE has entered it with the same signature. When the call
returns, its target is complete and its source may be overwritten.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import CField, sizeof
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

from shmem.abi.executor import Opcode
from shmem.abi.layout import CACHE_LINE, LINE_PAIR, WORD, CommState, SyncHeader, round_up
from shmem.abi.signature import DIRECT_PROTOCOL, NEGOTIATED_PROTOCOL, PUSH_PROTOCOL, VARIANT_SHIFT
from shmem.job.communicator import CommLayout
from shmem.job.tuning import NEVER
from shmem.program.builder import (
    Block,
    Conditions,
    Function,
    Label,
    ProgramBuilder,
    Register,
    Value,
)


class HostServices(NamedTuple):
    """What only a communicator within one host uses. Without them, programs are unrolled."""

    copy_cma: int  # see `native.cma`
    own_pid: int
    allocation_count: int  # the address of that field of the RuntimeState


@dataclass(frozen=True)
class CollectiveArguments:
    """The operands of one collective. Addresses and sizes are in bytes."""

    target: Value
    source: Value
    nbytes: Value  # of one block
    stride: Value  # between blocks, in an array that has one block per PE
    root: int = 0
    reducer: Function = 0
    identity: int = 0  # address of IDENTITY_BYTES of the operator's identity
    skip_own: bool = False  # leave this PE's own block of the target unwritten
    is_associative: bool = False  # whether the reducer may be applied to its own results


IDENTITY_BYTES = 4096
StagingLookup = Callable[[Value], Value]  # maps a rank to the address of its payload
# The target, which must be in the heap, and the function that emits the protocol.
PushProtocol = tuple[Value, Block]
WordLookup = Callable[[Value, int], Value]  # takes a rank and an index


class PipelineStep(NamedTuple):
    payloads: StagingLookup
    start: Value
    length: Value
    lag: Value


def _is_within(addresses: Sequence[Value], region: range) -> Conditions:
    bounds = (((each, region.start), (region.stop - 1, each)) for each in addresses)
    return list(chain.from_iterable(bounds))


class AlgorithmContext:
    """Emits the communication of one call on a communicator."""

    def __init__(
        self,
        plan: ProgramBuilder,
        comm: CommLayout,
        signature: Value,
        count: Value,
        tag: int = 0,
        services: HostServices | None = None,
    ) -> None:
        self.plan = plan
        self.services = services
        self.rank = comm.rank
        self.size = comm.size
        self.tuning = comm.tuning
        self.all_ranks = range(comm.size)
        self.has_tile_buffers = bool(comm.tile_distance)
        self.staging_capacity = self.tuning.staging if self.has_tile_buffers else self.tuning.tile
        self.is_unrolled = not services or comm.size <= self.tuning.unrolled_members
        # A graph may merge a collective's synchronization with one that its neighbor needs.
        self.may_run_ahead = bool(services and self.tuning.run_ahead_calls and not tag)
        self._comm = comm
        self._signature = signature
        self._count = count
        self._context: Value = comm.variant(tag) << VARIANT_SHIFT
        self._staged_label = plan.bind_label(Label())
        self._next_swap_buffer: Value | None = None
        # Set if some PEs have no operand to share, so that size alone makes them select direct.
        self.peers_assume_direct = False
        self.min_push_bytes = self.tuning.push

    def emit_algorithm(
        self, name: str, algorithm: Callable[..., None], arguments: CollectiveArguments
    ) -> None:
        """Emit the collective `name`. Another transport may substitute its own algorithm."""
        algorithm(self, arguments)

    def set_variant(self, variant: Value) -> None:
        """Replace the tag's variant by the 32-bit `variant`, which is known only at run time."""
        self._context = variant * (1 << VARIANT_SHIFT)

    def stagger_ranks(self, ranks: Sequence[int]) -> list[int]:
        """Return `ranks` starting at this PE, so that not all PEs read one peer at once."""
        return sorted(ranks, key=lambda pe: (pe - self.rank) % self.size)

    def get_peers(self, ranks: Sequence[int]) -> list[int]:
        return [pe for pe in self.stagger_ranks(ranks) if pe != self.rank]

    def iterate_peers(self, ranks: Sequence[int]) -> Iterator[Value]:
        """Yield `get_peers(ranks)`. In a large team, the `for` statement's body becomes a loop."""
        if self.is_unrolled or not isinstance(ranks, range):
            yield from self.get_peers(ranks)
            return
        yield from self.plan.repeat(range(max(ranks.start, self.rank + 1), ranks.stop))
        yield from self.plan.repeat(range(ranks.start, min(ranks.stop, self.rank)))

    def iterate(self, ranks: Sequence[int], skip_own: bool = False) -> Iterator[Value]:
        """Yield this PE's rank, which is never a register, and then its peers in `ranks`."""
        if self.rank in ranks and not skip_own:
            yield self.rank
        yield from self.iterate_peers(ranks)

    def map_ranks(self, function: Callable[[Value], Value], ranks: Sequence[int]) -> list[Value]:
        """Return `function` of each of the consecutive `ranks`, in order."""
        if self.is_unrolled or len(ranks) < 2:
            return [function(pe) for pe in ranks]
        values: list[Value] = [Register(self.plan) for _ in ranks]
        for pe in self.iterate(ranks):
            self.plan.assign_indexed(values, pe - ranks[0], function(pe))
        return values

    def get_peer_index(self, owner: Value, peer: Value) -> Value:
        """Return the index of `peer` among the members other than `owner`."""
        return self.plan.minimum(peer, self.plan.maximum(owner, peer - 1))

    def locate_state(self, field: CField) -> Value:
        address: Value = self._comm.state + field.offset
        return address

    def _load_state(self, field: CField) -> Value:
        return self.plan.load(self.locate_state(field))

    def _make_lookup(self, offset: Value) -> StagingLookup:
        """Return a lookup of the address at `offset` from each member's first payload."""
        plan, payloads = self.plan, self._comm.payloads
        if self.is_unrolled:
            return lambda pe: offset + payloads[cast(int, pe)]
        table, distance = self._load_state(CommState.headers), offset + sizeof(SyncHeader)
        return lambda pe: (
            offset + payloads[pe]
            if isinstance(pe, int)
            else plan.load(plan.multiply_add(pe, WORD, table)) + distance
        )

    def get_staging(self) -> StagingLookup:
        """Return a lookup of the staging buffers of the next synchronization."""
        return self._make_lookup(self._load_state(CommState.next_staging))

    def declare_readers(
        self, readers: Iterable[int], get_range: Callable[[int], tuple[Value, Value]]
    ) -> None:
        """Declare the (address, length) in this PE's next staging buffer that each reader reads.

        Only those ranges are sent to remote `readers`. Without this call, the whole buffer is.
        """

    def get_payloads(self, staging: StagingLookup | None = None) -> StagingLookup:
        """Return a lookup of each PE's tile buffer for the next synchronization.

        Across hosts that is `staging`. Two PEs exchange swap buffers at the synchronization, so
        each fills cache lines that it has just read and need not reclaim from its peer's cache.
        After the exchange a PE must not access the buffer that it sent; it next fills the other.
        """
        if self._comm.swap_buffers:
            own_buffer = self._load_state(CommState.swap_buffer)
            self._next_swap_buffer = peer_buffer = sum(self._comm.swap_buffers) - own_buffer
            return lambda pe: own_buffer if pe == self.rank else peer_buffer
        if not self.has_tile_buffers:
            return staging or self.get_staging()
        self._acquire_tile_buffers()
        return self._make_lookup(self._load_state(CommState.next_tile) + self._comm.tile_distance)

    def _acquire_tile_buffers(self) -> None:
        """Wait for the members that this PE ran ahead of, which may still read a tile buffer."""
        if self.tuning.run_ahead_calls:
            self.plan.emit(Opcode.VERIFY, self._comm.state, 0, 0, 0)

    def get_fragment_size(self, count: int, header: int = 0) -> int:
        """Return the size of each of `count` fragments of a tile, in whole cache lines if any."""
        capacity = (self.tuning.tile - header) // max(count, 1)
        return capacity // CACHE_LINE * CACHE_LINE or capacity

    def balance_tiles(self, nbytes: Value, tile: int) -> Value:
        """Return a size of at most `tile` that splits `nbytes` evenly, if PEs swap buffers.

        After a short tile, a PE would have read only part of the buffer that it fills next.
        """
        if not self._comm.swap_buffers or (isinstance(nbytes, int) and nbytes <= tile):
            return tile

        def get_size() -> Value:
            count = (nbytes + (tile - 1)) // tile
            return ((nbytes - 1) // (count * LINE_PAIR) + 1) * LINE_PAIR

        if isinstance(nbytes, int):
            return get_size()
        size = self.plan.variable(tile)
        self.plan.branch([(nbytes, tile + 1)], lambda: self.plan.assign(size, get_size()))
        return size

    def get_remote_footprint(self, nbytes: Value) -> Value:
        """Return the footprint for copying part of a block of `nbytes` for another core."""
        if self.tuning.remote_streaming_bytes >= NEVER:
            return 0
        limit = self.tuning.streaming_bytes
        return self.plan.minimum(nbytes + (limit - self.tuning.remote_streaming_bytes), limit)

    def pipeline(self, nbytes: Value, min_chunk: int, count: int) -> Iterator[PipelineStep]:
        """Loop over `nbytes`, with the tile buffers as a ring of steps of `count` chunks each.

        The first step has no lag, so it frees the ring and compares all signatures and protocols.
        Nor has the last, so the next call finds the other tile buffer free.
        """
        plan, tile = self.plan, self.tuning.tile
        min_step = round_up(min_chunk * count, LINE_PAIR)
        # Short steps start the pipeline sooner, and long ones need fewer synchronizations.
        max_scale = 2 if 4 * min_step <= tile else 1
        scale = plan.minimum(nbytes // tile + 1, max_scale) if max_scale > 1 else 1
        max_lag = min(2 * (tile // min_step // max_scale) - 2, self.tuning.staging_count // 2 - 1)
        chunk, step_bytes = min_chunk * scale, min_step * scale
        steps_per_tile = tile // step_bytes
        self._acquire_tile_buffers()
        with plan.tiles(nbytes, chunk) as (start, length):
            index = start // (2 * chunk)
            index -= index // steps_per_tile * steps_per_tile
            offset = plan.multiply_add(index, step_bytes, self._load_state(CommState.next_tile))
            payloads = self._make_lookup(offset + self._comm.tile_distance)
            lag = plan.minimum(plan.minimum(start, nbytes - start - length), max_lag)
            yield PipelineStep(payloads, start, length, lag)

    def get_run_ahead_lag(self) -> Value:
        """Return the lag of a tiny call.

        It is 0 while there are symmetric arrays, whose puts the call may have to order. It is 0 in
        a program's first run too, so that most mismatches are raised by the call that has them.
        """
        assert self.services
        plan, calls = self.plan, self.plan.add_static_variable()
        lag = calls - calls * plan.minimum(plan.load(self.services.allocation_count), 1)
        plan.assign(calls, self.tuning.run_ahead_calls)
        return lag

    def synchronize(self) -> None:
        """Wait until all members have arrived."""
        self._emit_sync(0, range(0))

    def synchronize_with(self, senders: Sequence[int], lag: Value) -> None:
        """Wait for the consecutive `senders`, and for the other members only with `lag`.

        A PE that any other names among `senders` must name itself too.
        """
        if lag == 0:
            return self.synchronize()
        self._emit_sync(lag, range(senders[0], senders[-1] + 1) if senders else range(0))

    def _emit_sync(self, lag: Value, senders: range) -> None:
        comm, header = self._comm.state, (self._signature, self._count, self._context)
        awaited = lag, senders.start, senders.stop
        self.plan.emit(Opcode.SYNC, comm, *awaited, *header, self._staged_label)
        if self._next_swap_buffer is not None:
            self.plan.store(comm + CommState.swap_buffer.offset, self._next_swap_buffer)
            self._next_swap_buffer = None

    def publish_address(self, slot: Value, address: Value) -> None:
        """Store `address` at `slot` as an offset, since the segment's base differs by process."""
        self.plan.store(slot, address - self._comm.segment.start)

    def load_address(self, slot: Value) -> Value:
        return self.plan.load(slot) + self._comm.segment.start

    def exchange_words(self, *words: Value) -> WordLookup:
        """Synchronize, and return a lookup of the peers' `words`."""
        staging = self.get_staging()
        for index, word in enumerate(words):
            self.plan.store(staging(self.rank) + index * WORD, word)
        self.synchronize()
        return lambda pe, index: self.plan.load(staging(pe) + index * WORD)

    def exchange_addresses(self, *addresses: Value) -> WordLookup:
        """Open the direct protocol. Return a lookup of each PE's `addresses`."""
        base = self._comm.segment.start
        get_offset = self.exchange_words(*(address - base for address in addresses))
        return lambda pe, index: (
            addresses[index] if pe == self.rank else get_offset(pe, index) + base
        )

    def is_in_segment(self, *addresses: Value) -> Conditions:
        return _is_within(addresses, self._comm.segment)

    def select_protocol(
        self,
        nbytes: Value,
        threshold: int,
        operands: Sequence[Value],
        direct: Block,
        staged: Block,
        push: PushProtocol | None = None,
    ) -> None:
        """Emit `push` or `direct` for heap operands above `threshold` bytes, else `staged`.

        If both apply, `push` needs blocks of `min_push_bytes`.
        A PE knows only its own `operands`, so its first sync header carries its protocol. If the
        protocols differ, all PEs detect that and restart with the staged one.
        """
        plan = self.plan
        is_large: Conditions = [(nbytes, threshold + 1), (self.size, 2)]
        self._staged_label, end = Label(), Label()

        def emit_protocol(protocol: int, emit: Block) -> None:
            context, self._context = self._context, self._context + protocol
            emit()
            self._context = context
            plan.jump(end)

        can_pull, pull = [*is_large, *self.is_in_segment(*operands)], Label()
        if push:  # not into a temporary, which its owner reads next and so should cache

            def emit_push() -> None:
                plan.branch([(self.min_push_bytes - 1, nbytes), *can_pull], lambda: plan.jump(pull))
                emit_protocol(PUSH_PROTOCOL, push[1])

            plan.branch([*is_large, *_is_within(push[:1], self._comm.heap)], emit_push)
        plan.bind_label(pull)
        plan.branch(can_pull, lambda: emit_protocol(DIRECT_PROTOCOL, direct))
        if self.peers_assume_direct and operands:  # report the mismatch before staging a tile
            plan.branch(is_large, self.synchronize)
        plan.bind_label(self._staged_label)
        staged()
        plan.bind_label(end)

    def negotiate(self, word: Value, result_flag: Value) -> None:
        """Before a call, store 1 at `result_flag` if all PEs pass the same `word`.

        A PE that does not negotiate has begun the call, and restarts it with the staged protocol.
        """
        self._staged_label, self._context = Label(), self._context + NEGOTIATED_PROTOCOL
        get_word = self.exchange_words(word)
        for pe in self.iterate_peers(self.all_ranks):
            other = get_word(pe, 0)
            self.plan.jump_if_less(word, other, self._staged_label)
            self.plan.jump_if_less(other, word, self._staged_label)
        self.plan.store(result_flag, 1)
        self.plan.bind_label(self._staged_label)

    def reduce(
        self,
        arguments: CollectiveArguments,
        targets: Sequence[Value],
        sources: Sequence[Value],
        nbytes: Value,
        footprint: Value = 0,
    ) -> None:
        counts = len(sources), len(targets)
        self.plan.call(arguments.reducer, nbytes, footprint, *counts, *sources, *targets)

    def get_slices(self, nbytes: Value) -> Callable[[Value], tuple[Value, Value]]:
        """Return each rank's (start, length) of `nbytes`, in cache lines. A length may be < 0."""
        lines = (nbytes + (self.size * CACHE_LINE - 1)) // (self.size * CACHE_LINE)
        width = lines * CACHE_LINE

        def get_slice(pe: Value) -> tuple[Value, Value]:
            start = width * pe
            return start, self.plan.minimum(width, nbytes - start)

        return get_slice
