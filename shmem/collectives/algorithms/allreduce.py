"""Allreduce and reduce-to-root.

Small arrays: every receiver reduces the whole array, after one synchronization.
Large arrays: each PE reduces one slice, which divides the work and the reads by the PE count.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shmem.collectives.algorithms.context import (
    AlgorithmContext,
    CollectiveArguments,
    StagingLookup,
)
from shmem.collectives.algorithms.transfer import BlockTransfer
from shmem.program.builder import Value


def emit_allreduce(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    _Reduction(context, arguments, context.all_ranks).emit()


def emit_reduce_to(context: AlgorithmContext, arguments: CollectiveArguments) -> None:
    _Reduction(context, arguments, [arguments.root]).emit()


@dataclass(frozen=True)
class _Reduction:
    context: AlgorithmContext
    arguments: CollectiveArguments
    receivers: Sequence[int]

    def emit(self) -> None:
        context, arguments, nbytes = self.context, self.arguments, self.arguments.nbytes
        emit_whole = BlockTransfer(
            context, arguments, context.all_ranks, self.receivers
        ).emit_staged
        has_one_receiver = len(self.receivers) == 1

        def emit_direct() -> None:
            min_bytes = 0 if has_one_receiver else context.tuning.reduce_push
            context.plan.branch(
                [(nbytes, min_bytes)] if min_bytes else [], self._emit_push, self._emit_pull
            )

        def emit_sliced() -> None:
            operands = [arguments.source, arguments.target][: 1 + (context.rank in self.receivers)]
            # A pipeline from one PE to another leaves the receiver less work than slices do.
            staged = emit_whole if has_one_receiver and context.size == 2 else self._emit_staged
            context.select_protocol(nbytes, 0, operands, emit_direct, staged)

        threshold = context.tuning.get_sliced_threshold(context.size)
        context.plan.branch([(threshold, nbytes)], emit_whole, emit_sliced)

    def _emit_push(self) -> None:
        """Reduce this PE's slice of every `source` into every receiver's `target`, in one pass."""
        context, arguments, nbytes = self.context, self.arguments, self.arguments.nbytes
        get_address = context.exchange_addresses(arguments.source, arguments.target)
        start, length = context.get_slices(nbytes)(context.rank)
        sources = context.map_ranks(lambda pe: get_address(pe, 0) + start, context.all_ranks)
        targets = context.map_ranks(lambda pe: get_address(pe, 1) + start, self.receivers)
        footprint = nbytes * len(self.receivers)
        footprint = context.plan.maximum(footprint, context.get_remote_footprint(nbytes))
        context.reduce(arguments, targets, sources, length, footprint)
        context.synchronize()

    def _emit_pull(self) -> None:
        """Read the sources in place, and stage only the results. No PE accesses a peer's target."""
        context, plan, source = self.context, self.context.plan, self.arguments.source
        nbytes, step = self.arguments.nbytes, context.tuning.tile * context.size
        with plan.tiles(nbytes, context.balance_tiles(nbytes, step)) as tile:
            get_address = context.exchange_addresses(source + tile[0])
            self._reduce_slices(*tile, lambda pe: get_address(pe, 0))

    def _emit_staged(self) -> None:
        """Send the slices of each tile to their reducers: two synchronizations per tile."""
        context, plan, rank = self.context, self.context.plan, self.context.rank
        nbytes = self.arguments.nbytes
        step = context.balance_tiles(nbytes, context.tuning.tile)
        with plan.tiles(nbytes, step) as (tile_start, tile_length):
            source, inputs = self.arguments.source + tile_start, context.get_payloads()
            get_slice = context.get_slices(tile_length)
            start, length = get_slice(rank)
            end = start + length
            plan.copy(inputs(rank), source, plan.minimum(start, tile_length))
            plan.copy(inputs(rank) + end, source + end, tile_length - end)

            def locate_slice(pe: int) -> tuple[Value, Value]:
                slice_start, slice_length = get_slice(pe)
                return inputs(rank) + slice_start, slice_length

            context.declare_readers(context.all_ranks, locate_slice)
            context.synchronize()
            self._reduce_slices(
                tile_start, tile_length, lambda pe: source if pe == rank else inputs(pe), True
            )

    def _reduce_slices(
        self, tile_start: Value, tile_length: Value, inputs: StagingLookup, is_staged: bool = False
    ) -> None:
        """Reduce this PE's slice of one tile of `inputs`, and exchange the results."""
        context, plan, rank = self.context, self.context.plan, self.context.rank
        target, get_slice = self.arguments.target + tile_start, context.get_slices(tile_length)
        start, length = get_slice(rank)
        results = context.get_payloads()

        def locate_result(pe: Value, slice_start: Value) -> Value:
            # A swap buffer holds the staged input too, which a result may only overwrite exactly.
            return results(pe) + slice_start * int(is_staged)

        sources = context.map_ranks(lambda pe: inputs(pe) + start, context.all_ranks)
        targets = [target + start] if rank in self.receivers else []
        if list(self.receivers[:2]) != [rank]:
            targets.append(locate_result(rank, start))
        context.reduce(self.arguments, targets, sources, length)
        context.declare_readers(self.receivers, lambda _: (locate_result(rank, start), length))
        context.synchronize()
        footprint = self.arguments.nbytes * len(self.receivers)
        for pe in context.iterate_peers(context.all_ranks if rank in self.receivers else ()):
            offset, slice_bytes = get_slice(pe)
            plan.copy(target + offset, locate_result(pe, offset), slice_bytes, footprint)
