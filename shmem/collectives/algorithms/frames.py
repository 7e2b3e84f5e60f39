"""The exchange of frames, which are serialized objects of any length, in one synchronization.

A sender posts a length word and then its body: one frame, or a table of offsets and one frame for
each member. A length of OVERFLOW tells all members that the body did not fit.
"""

from collections.abc import Sequence
from functools import partial

from shmem.abi.frames import OVERFLOW
from shmem.abi.layout import INLINE_BYTES, WORD
from shmem.collectives.algorithms.context import AlgorithmContext
from shmem.job.tuning import NEVER
from shmem.program.builder import Value

_MAX_INLINE_BODY = INLINE_BYTES - WORD


def emit_frame_exchange(
    context: AlgorithmContext,
    senders: Sequence[int],
    receivers: Sequence[int],
    is_per_peer: bool,
    pack_function: int,
    frames: Value,
    table: Value,
) -> None:
    """Send the Python object `frames`, and store at `table` where the received ones are.

    `abi.frames` describes the table. Its addresses are valid until this PE's next synchronization.
    """
    plan, rank = context.plan, context.rank
    staging = context.get_staging()
    payloads = context.get_payloads(staging)

    def locate_body(pe: int, length: Value) -> Value:
        body = plan.variable(staging(pe) + WORD)
        plan.branch([(length, _MAX_INLINE_BODY + 1)], lambda: plan.assign(body, payloads(pe), WORD))
        return body

    if rank in senders and list(receivers) == [rank]:
        plan.store(staging(rank), 0)
        context.declare_readers(context.all_ranks, lambda _: (staging(rank), WORD))
    elif rank in senders:
        buffers = staging(rank), _MAX_INLINE_BODY, payloads(rank) + WORD, context.tuning.tile - WORD
        # If data flows one way between two PEs, the receiver caches both swap buffers.
        is_one_way = context.size == 2 and min(len(senders), len(receivers)) == 1
        streaming_bytes = context.tuning.remote_streaming_bytes if is_one_way else NEVER
        plan.call(pack_function, frames, rank, *buffers, streaming_bytes)
        own_length = plan.load(staging(rank))
        own_body = locate_body(rank, own_length)
        context.declare_readers(context.all_ranks, lambda _: (staging(rank), WORD))
        context.declare_readers(receivers, lambda _: (own_body, own_length))
    else:
        context.declare_readers((), lambda _: (0, 0))
    context.synchronize()

    def store_extent(index: int, pe: int, length: Value) -> None:
        if rank not in receivers:
            return
        address: Value = 0 if pe == rank else locate_body(pe, length)
        if pe == rank:
            length = rank
        elif is_per_peer:
            start = plan.load(address + WORD * rank)
            address, length = address + start, plan.load(address + WORD * (rank + 1)) - start
        plan.store(table + WORD * (1 + 2 * index), address)
        plan.store(table + WORD * (2 + 2 * index), length)

    count = plan.variable(len(senders) if rank in receivers else 0)
    for index, pe in enumerate(senders):
        length = plan.load(staging(pe))
        on_overflow = partial(plan.assign, count, OVERFLOW)
        plan.branch([(OVERFLOW, length)], on_overflow, partial(store_extent, index, pe, length))
    plan.store(table, count)
