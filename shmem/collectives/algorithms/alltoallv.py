"""All-to-all with variable counts, which the program reads each time it runs.

A row is one index of an array's first axis, and has `arguments.nbytes` bytes. Counts and
displacements are in rows. The program tests conditions that hold only for valid counts, and calls
`CountTable` to check all other cases.

Each staging buffer starts with a header. Its first word packs the number of steps (with CMA, the
pid) and the bytes of each block that the sender stages per step. Each peer's `_Field`s follow.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple, cast

from shmem.abi.layout import CACHE_LINE, WORD, round_up
from shmem.collectives.algorithms.cma import CmaCopier, try_cma
from shmem.collectives.algorithms.context import (
    AlgorithmContext,
    CollectiveArguments,
    StagingLookup,
)
from shmem.collectives.algorithms.counts import CountField, CountTable
from shmem.job.tuning import NEVER
from shmem.program.builder import Function, Label, Register, Value

_ANY_COUNT = -1  # the expected count of a PE that passed no `recv_counts`


class _Field(IntEnum):
    SENT = 0
    EXPECTED = 1
    ADDRESS = 2  # of the block or, when it is staged, its offset in the tile buffer


class _Blocks(NamedTuple):
    """The count and the first row of each PE's block in one array."""

    get_count: Callable[[Value], Value]
    get_start: Callable[[Value], Value]


def _look_up(values: Sequence[Value]) -> Callable[[Value], Value]:
    """Return a lookup for an unrolled program, in which every rank is an integer."""
    return lambda pe: values[cast(int, pe)]


def emit_alltoallv(
    context: AlgorithmContext,
    arguments: CollectiveArguments,
    table: CountTable,
    target_rows: Value,
    source_rows: Value,
    round_index: Value = 0,
) -> None:
    """Emit one round, in which each block is offset by `round_index` times its count."""
    call = _Alltoallv(context, arguments, table, target_rows, source_rows, round_index)
    push = (arguments.target, call.emit_push) if call.expected else None
    nbytes, threshold = source_rows * arguments.nbytes, context.tuning.direct
    operands = [arguments.source]
    # Sizes differ between PEs, which must all prefer the same protocol.
    context.min_push_bytes = 0 if context.tuning.remote_streaming_bytes < NEVER else NEVER
    context.select_protocol(nbytes, threshold, operands, call.emit_direct, call.emit_staged, push)


class _Alltoallv:
    def __init__(
        self,
        context: AlgorithmContext,
        arguments: CollectiveArguments,
        table: CountTable,
        target_rows: Value,
        source_rows: Value,
        round_index: Value,
    ) -> None:
        self._context, self._plan, self._rank = context, context.plan, context.rank
        self._arguments, self._table, self._round_index = arguments, table, round_index
        self._target_rows = target_rows
        self._radix = context.tuning.tile + 1
        self._footprint = target_rows * arguments.nbytes * context.size
        check = table.check_arguments, target_rows, source_rows
        self._sent = self._load_blocks(False, source_rows, *check)
        self.expected = None
        if table.is_given(CountField.RECV_COUNTS):
            self.expected = self._load_blocks(True, target_rows, *check)

    def _locate_entry(self, field: CountField, pe: Value) -> Value:
        return self._plan.multiply_add(pe, WORD, self._table.get_address(field))

    def _load_blocks(self, is_target: bool, rows: Value, check: Function, *words: Value) -> _Blocks:
        """Call `check` unless the blocks fit in `rows`, and a target's ascend. No sum can wrap."""
        plan, ranks, is_unrolled = self._plan, self._context.all_ranks, self._context.is_unrolled
        counts = CountField.RECV_COUNTS if is_target else CountField.SEND_COUNTS
        starts = CountField.RECV_DISPLS if is_target else CountField.SEND_DISPLS
        get_count, is_packed = self._load_column(counts), not self._table.is_given(starts)
        if is_packed and is_unrolled:
            get_start = _look_up(list(accumulate(map(get_count, ranks[:-1]), initial=0)))
        else:
            total = plan.variable(0) if is_packed else 0
            for pe in plan.repeat(ranks if is_packed else range(0)):
                plan.store(self._locate_entry(starts, pe), total)
                plan.assign(cast(Register, total), total, plus=get_count(pe))
            get_start = self._load_column(starts)
        invalid, done = Label(), Label()
        end = plan.variable(0) if is_target and not is_packed else None
        for pe in ranks if is_unrolled else plan.repeat(ranks):
            count, start = get_count(pe), get_start(pe)
            plan.jump_if_less(count, 0, invalid)
            plan.jump_if_less(rows - count, start, invalid)
            if not is_packed:
                plan.jump_if_less(start, end or 0, invalid)
            if end:
                plan.assign(end, start, plus=count)
        plan.jump(done)
        plan.bind_label(invalid)
        plan.call(check, *words)
        plan.bind_label(done)
        return _Blocks(get_count, get_start)

    def _load_column(self, field: CountField) -> Callable[[Value], Value]:
        def load(pe: Value) -> Value:
            return self._plan.load(self._locate_entry(field, pe))

        is_unrolled = self._context.is_unrolled
        return _look_up(list(map(load, self._context.all_ranks))) if is_unrolled else load

    def _locate_block(self, array: Value, blocks: _Blocks, pe: Value) -> Value:
        row = blocks.get_start(pe)
        if self._round_index != 0:
            row = self._plan.multiply_add(blocks.get_count(pe), self._round_index, row)
        return self._plan.multiply_add(row, self._arguments.nbytes, array)

    def _locate_field(self, header: Value, owner: Value, peer: Value, field: _Field) -> Value:
        index = self._context.get_peer_index(owner, peer)
        return header + self._plan.multiply_add(index, WORD * len(_Field), WORD * (1 + field))

    def _check_counts(self, sender: Value, receiver: Value, sent: Value, expected: Value) -> None:
        plan, done = self._plan, Label()
        plan.branch([(sent, expected), (expected, sent)], lambda: plan.jump(done))
        plan.jump_if_less(expected, 0, done)
        plan.call(self._table.raise_count_mismatch, sender, receiver, sent, expected)
        plan.bind_label(done)

    def _exchange_counts(self, staging: StagingLookup, least_expected: Register) -> _Blocks:
        """Return the blocks to receive. Lower `least_expected` to each peer's expected count."""
        context, plan, rank, expected = self._context, self._plan, self._rank, self.expected
        own_header = staging(rank)
        for pe in context.iterate_peers(context.all_ranks):
            field = self._locate_field(own_header, rank, pe, _Field.SENT)
            plan.store(field, self._sent.get_count(pe))
            plan.store(field + WORD, expected.get_count(pe) if expected else _ANY_COUNT)
        context.synchronize()
        for pe in context.iterate(context.all_ranks):
            received_count = sent_count = self._sent.get_count(pe)
            if pe != rank:
                field = self._locate_field(staging(pe), pe, rank, _Field.SENT)
                received_count, expected_count = plan.load(field), plan.load(field + WORD)
                self._check_counts(rank, pe, sent_count, expected_count)
                plan.assign(least_expected, plan.minimum(least_expected, expected_count))
            if expected:
                self._check_counts(pe, rank, received_count, expected.get_count(pe))
            else:
                plan.store(self._locate_entry(CountField.RECV_COUNTS, pe), received_count)
        rows = self._target_rows
        return expected or self._load_blocks(True, rows, self._table.check_received_counts, rows)

    def _exchange_addresses(self, array: Value, blocks: _Blocks) -> tuple[_Blocks, StagingLookup]:
        """Return the blocks to receive, and the address of this PE's block in each `array`."""
        context, rank, staging = self._context, self._rank, self._context.get_staging()
        for pe in context.iterate_peers(context.all_ranks):
            field = self._locate_field(staging(rank), rank, pe, _Field.ADDRESS)
            context.publish_address(field, self._locate_block(array, blocks, pe))
        received = self._exchange_counts(staging, self._plan.variable(0))

        def locate(pe: Value) -> Value:
            if pe == rank:
                return self._locate_block(array, blocks, rank)
            return context.load_address(self._locate_field(staging(pe), pe, rank, _Field.ADDRESS))

        return received, locate

    def emit_push(self) -> None:
        assert self.expected
        context, arguments, plan = self._context, self._arguments, self._plan
        _, targets = self._exchange_addresses(arguments.target, self.expected)
        for pe in context.iterate(context.all_ranks, arguments.skip_own):
            source = self._locate_block(arguments.source, self._sent, pe)
            nbytes, footprint = self._sent.get_count(pe) * arguments.nbytes, self._footprint
            if pe != self._rank:
                footprint = plan.maximum(footprint, context.get_remote_footprint(nbytes))
            plan.copy(targets(pe), source, nbytes, footprint)
        context.synchronize()

    def emit_direct(self) -> None:
        context, arguments = self._context, self._arguments
        received, sources = self._exchange_addresses(arguments.source, self._sent)
        for pe in context.iterate(context.all_ranks, arguments.skip_own):
            target = self._locate_block(arguments.target, received, pe)
            nbytes = received.get_count(pe) * arguments.nbytes
            self._plan.copy(target, sources(pe), nbytes, self._footprint)
        context.synchronize()

    def _divide_tile(self, header_bytes: int) -> tuple[Value, Value, Value]:
        """Return the largest block, the fragment size, and 0 if all blocks start at one address.

        Those are staged only once. Otherwise the blocks that are not empty share the tile.
        """
        context, plan, sent = self._context, self._plan, self._sent
        row_bytes, capacity = self._arguments.nbytes, context.tuning.tile - header_bytes
        if context.size <= 2:
            largest_bytes = reduce(plan.maximum, map(sent.get_count, context.all_ranks)) * row_bytes
            return largest_bytes, context.balance_tiles(largest_bytes, capacity), 1
        largest = plan.variable(sent.get_count(self._rank))
        block_count, are_distinct = plan.variable(0), plan.variable(0)
        may_share = self._table.is_given(CountField.SEND_DISPLS)
        own_block = self._locate_block(0, sent, self._rank) if may_share else 0
        for pe in context.iterate_peers(context.all_ranks):
            count = sent.get_count(pe)
            plan.assign(largest, plan.maximum(largest, count))
            plan.assign(block_count, block_count, plus=plan.minimum(count, 1))
            if may_share:
                block = self._locate_block(0, sent, pe)
                is_equal = [(block, own_block), (own_block, block)]
                plan.branch(is_equal, lambda: None, lambda: plan.assign(are_distinct, 1))
        stride = are_distinct if may_share else 1
        unit = CACHE_LINE if capacity >= CACHE_LINE * context.size else 1
        divisor = plan.maximum(block_count * stride, 1)
        return largest * row_bytes, capacity // unit // divisor * unit, stride

    def emit_staged(self) -> None:
        context, plan, rank, sent = self._context, self._plan, self._rank, self._sent
        arguments, ranks = self._arguments, context.all_ranks
        header_bytes = round_up(WORD * (1 + len(_Field) * (context.size - 1)), 32)
        # Across hosts, the header and the tile share a buffer.
        first_offset = header_bytes * (not context.has_tile_buffers)
        largest, own_fragment, stride = self._divide_tile(first_offset)
        steps = plan.variable((largest + own_fragment - 1) // own_fragment)
        least_expected, done = plan.variable(0 if self.expected else _ANY_COUNT), Label()

        with plan.loop(steps) as step:

            def get_length(count: Value, start: Value, fragment: Value) -> Value:
                return plan.minimum(count * arguments.nbytes - start, fragment)

            own_start = step * own_fragment
            source, staging = arguments.source + own_start, context.get_staging()
            payloads, own_header = context.get_payloads(staging), staging(rank)
            own_payload = payloads(rank)
            offset = plan.variable(first_offset) if context.size > 2 else first_offset
            context.declare_readers(ranks, lambda _: (own_header, header_bytes))
            if stride != 1:
                length = plan.minimum(largest - own_start, own_fragment) * (1 - stride)
                plan.copy(own_payload + offset, self._locate_block(source, sent, rank), length)
            parts = {}
            for pe in context.iterate_peers(ranks):
                slot, length = (
                    own_payload + offset,
                    get_length(sent.get_count(pe), own_start, own_fragment),
                )
                addresses = slot, self._locate_block(source, sent, pe)
                plan.copy(*addresses, length * stride, self._get_fill_footprint(pe))
                parts[pe] = slot, length
                if isinstance(offset, Register):
                    plan.store(self._locate_field(own_header, rank, pe, _Field.ADDRESS), offset)
                    plan.assign(offset, offset, plus=plan.maximum(length, 0) * stride)
            context.declare_readers(ranks, parts.__getitem__)
            # Last, since each store to a cache line that peers poll may have to take it back.
            self._publish_pair(own_header, steps, own_fragment)

            received = self._exchange_counts(staging, least_expected)
            for pe in context.iterate(ranks, arguments.skip_own):
                start, fragment, block = own_start, own_fragment, None
                if pe != rank:
                    header, block = staging(pe), payloads(pe)
                    peer_steps, fragment = self._load_pair(header)
                    plan.assign(steps, plan.maximum(steps, peer_steps))
                    start, peer_offset = step * fragment, offset
                    if context.size > 2:
                        peer_offset = plan.load(
                            self._locate_field(header, pe, rank, _Field.ADDRESS)
                        )
                    block += peer_offset
                target = arguments.target + start
                plan.copy(
                    self._locate_block(target, received, pe),
                    self._locate_block(source, sent, rank) if block is None else block,
                    get_length(received.get_count(pe), start, fragment),
                    self._footprint,
                )
            fragment_size = context.get_fragment_size(context.size - 1)
            min_steps = 2 + context.tuning.get_cma_threshold(context.size) // fragment_size
            emit_cma = partial(self._emit_cma_remainder, received, own_fragment)
            try_cma(context, [(steps, min_steps), (0, step)], emit_cma, done)
        # A PE without `recv_counts` alone checks its target's bounds, so all wait for that check.
        plan.branch([(least_expected, 0)], lambda: None, context.synchronize)
        plan.bind_label(done)

    def _get_fill_footprint(self, pe: Value) -> Value:
        """Return the footprint for staging the block of `pe`. Streaming defeats swap buffers."""
        context, plan = self._context, self._plan
        if context.tuning.remote_streaming_bytes >= NEVER or (
            context.size == 2 and not self.expected
        ):
            return 0
        footprint = context.get_remote_footprint(self._sent.get_count(pe) * self._arguments.nbytes)
        if context.size == 2 and self.expected:  # they help only if data flows both ways
            footprint *= 1 - plan.minimum(self.expected.get_count(pe), 1)
        return footprint

    def _publish_pair(self, header: Value, number: Value, fragment: Value) -> None:
        self._plan.store(header, self._plan.multiply_add(number, self._radix, fragment))

    def _load_pair(self, header: Value) -> tuple[Value, Value]:
        word = self._plan.load(header)
        number = word // self._radix
        return number, self._plan.multiply_add(number, -self._radix, word)

    def _emit_cma_remainder(
        self, received: _Blocks, own_fragment: Value, own_pid: int, copy: CmaCopier
    ) -> None:
        """Read what the first step has left, once all PEs know that it is large."""
        context, plan, rank, arguments = self._context, self._plan, self._rank, self._arguments
        staging, source = context.get_staging(), arguments.source + own_fragment
        self._publish_pair(staging(rank), own_pid, own_fragment)
        for pe in context.iterate_peers(context.all_ranks):
            field = self._locate_field(staging(rank), rank, pe, _Field.ADDRESS)
            plan.store(field, self._locate_block(source, self._sent, pe))
        context.synchronize()
        for pe in context.iterate(context.all_ranks, arguments.skip_own):
            header = staging(pe)
            pid, offset = (0, own_fragment) if pe == rank else self._load_pair(header)
            target = self._locate_block(arguments.target + offset, received, pe)
            nbytes = received.get_count(pe) * arguments.nbytes - offset
            if pe == rank:
                own_block = self._locate_block(source, self._sent, rank)
                plan.copy(target, own_block, nbytes, self._footprint)
            else:
                block = plan.load(self._locate_field(header, pe, rank, _Field.ADDRESS))
                copy(pid, target, block, nbytes, False)
