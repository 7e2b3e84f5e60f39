"""The compiled steps of moe_dispatch and moe_combine.

per_pe    the number of experts on each PE.
pair      one token and one of its choices of expert.
recv row  a pair's row on the PE of its expert, which orders them by expert, sender, token, choice.
header    the counts that a PE gathers to all before a dispatch. `table` holds every PE's header.
origin    the row of a pair's result in combine's receive buffer, or `~recv_row` if it is local.
"""

from functools import cache
from typing import Any

import numpy as np

import shmem
from shmem.kernels.operands import get_accumulator_spec

# A header's fields. From PAIR_COUNTS on, it counts pairs by PE, tokens by PE, and pairs by expert.
BAD_TOKEN, BAD_EXPERT, CAPACITY, PAIR_COUNTS = range(4)
# The rows of `transfers`: alltoallv counts by PE. The count for this PE itself is 0.
TOKENS_OUT, TOKENS_IN, RESULTS_OUT, RESULTS_IN = range(4)
# The rows of `cursors`: two by expert, and two by PE.
NEXT_RECV_ROW, NEXT_ORIGIN, LAST_ROW, LAST_TOKEN = range(4)


def _copy_row(target: Any, target_row: int, source: Any, row: int) -> None:
    for column in range(target.shape[1]):
        target[target_row, column] = source[row, column]


@shmem.kernel(writes="header", boundscheck=False)
def moe_count(
    block: int, n_blocks: int, header: Any, experts: Any, per_pe: int, n_pes: int, capacity: int
) -> None:
    for field in range(len(header)):
        header[field] = 0
    header[BAD_TOKEN], header[CAPACITY] = -1, capacity
    for token in range(experts.shape[0]):
        for choice in range(experts.shape[1]):
            expert = np.int64(experts[token, choice])
            if not 0 <= expert < per_pe * n_pes:
                header[BAD_TOKEN], header[BAD_EXPERT] = token, expert
                return
            pe, is_first = expert // per_pe, True
            for earlier in range(choice):
                is_first &= not 0 <= np.int64(experts[token, earlier]) - pe * per_pe < per_pe
            header[PAIR_COUNTS + pe] += 1
            header[PAIR_COUNTS + n_pes + pe] += is_first
            header[PAIR_COUNTS + 2 * n_pes + expert] += 1


def _can_route(table: Any) -> bool:
    for member in range(len(table)):
        recv_count = 0
        for sender in range(len(table)):
            recv_count += table[sender, PAIR_COUNTS + member]
        if table[member, BAD_TOKEN] >= 0 or recv_count > table[member, CAPACITY]:
            return False
    return True


def _compute_layout(cursors: Any, transfers: Any, counts: Any, table: Any, rank: int) -> None:
    n_pes, per_pe = len(table), len(counts)
    token_counts, expert_counts = PAIR_COUNTS + n_pes, PAIR_COUNTS + 2 * n_pes
    send_row = origin = 0
    for pe in range(n_pes):
        is_peer = pe != rank
        transfers[TOKENS_OUT, pe] = is_peer * table[rank, token_counts + pe]
        transfers[TOKENS_IN, pe] = is_peer * table[pe, token_counts + rank]
        transfers[RESULTS_OUT, pe] = is_peer * table[pe, PAIR_COUNTS + rank]
        transfers[RESULTS_IN, pe] = is_peer * table[rank, PAIR_COUNTS + pe]
        cursors[LAST_ROW, pe], cursors[LAST_TOKEN, pe] = send_row - 1, -1
        send_row += transfers[TOKENS_OUT, pe]
        recv_row = 0
        for expert in range(pe * per_pe, (pe + 1) * per_pe):
            first = recv_row
            for sender in range(n_pes):
                if sender == rank:
                    cursors[NEXT_RECV_ROW, expert], cursors[NEXT_ORIGIN, expert] = recv_row, origin
                recv_row += table[sender, expert_counts + expert]
            origin += is_peer * table[rank, expert_counts + expert]
            if not is_peer:
                counts[expert - pe * per_pe] = recv_row - first


@shmem.kernel(
    writes=("send_buffer", "recv_rows", "origins", "cursors", "transfers", "counts"),
    boundscheck=False,
)
def moe_pack(
    block: int,
    n_blocks: int,
    send_buffer: Any,
    recv_rows: Any,
    origins: Any,
    cursors: Any,
    transfers: Any,
    counts: Any,
    table: Any,
    tokens: Any,
    experts: Any,
    rank: int,
) -> None:
    """Pack a token once per PE, with the recv rows of its pairs there (-1 for other pairs)."""
    if not _can_route(table):
        raise IndexError("moe_dispatch: an expert or a row is out of range")
    _compute_layout(cursors, transfers, counts, table, rank)
    for token in range(experts.shape[0]):
        for choice in range(experts.shape[1]):
            expert = np.int64(experts[token, choice])
            pe, recv_row = expert // len(counts), cursors[NEXT_RECV_ROW, expert]
            cursors[NEXT_RECV_ROW, expert] += 1
            if pe == rank:
                origins[token, choice] = ~recv_row
                continue
            origins[token, choice] = cursors[NEXT_ORIGIN, expert]
            cursors[NEXT_ORIGIN, expert] += 1
            is_new = cursors[LAST_TOKEN, pe] != token
            row = cursors[LAST_ROW, pe] + is_new
            cursors[LAST_ROW, pe], cursors[LAST_TOKEN, pe] = row, token
            if is_new:
                for other in range(recv_rows.shape[1]):
                    recv_rows[row, other] = -1
                _copy_row(send_buffer, row, tokens, token)
            recv_rows[row, choice] = recv_row


@shmem.kernel(writes="out", boundscheck=False)
def moe_unpack(
    block: int,
    n_blocks: int,
    out: Any,
    recv_buffer: Any,
    recv_rows: Any,
    transfers: Any,
    tokens: Any,
    origins: Any,
) -> None:
    for token in range(origins.shape[0]):
        for choice in range(origins.shape[1]):
            if origins[token, choice] < 0:
                _copy_row(out, ~origins[token, choice], tokens, token)
    recv_count = 0
    for pe in range(transfers.shape[1]):
        recv_count += transfers[TOKENS_IN, pe]
    for row in range(recv_count):
        for choice in range(recv_rows.shape[1]):
            if recv_rows[row, choice] >= 0:
                _copy_row(out, recv_rows[row, choice], recv_buffer, row)


@shmem.kernel(writes=("send_buffer", "next_rows"), boundscheck=False)
def moe_return(
    block: int, n_blocks: int, send_buffer: Any, next_rows: Any, results: Any, table: Any, rank: int
) -> None:
    """Regroup the results for other PEs by sender."""
    n_pes = len(table)
    per_pe = (table.shape[1] - PAIR_COUNTS) // n_pes - 2
    if table[rank, CAPACITY] < 0:
        raise ValueError("moe_combine: the dispatch has not run yet")
    row = 0
    for sender in range(n_pes):
        next_rows[sender] = row
        row += (sender != rank) * table[sender, PAIR_COUNTS + rank]
    if row + table[rank, PAIR_COUNTS + rank] > len(results):
        raise ValueError("moe_combine: results has fewer rows than the dispatch delivered")
    recv_row = 0
    for expert in range(rank * per_pe, (rank + 1) * per_pe):
        for sender in range(n_pes):
            count = table[sender, PAIR_COUNTS + 2 * n_pes + expert]
            if sender != rank:
                for offset in range(count):
                    _copy_row(send_buffer, next_rows[sender] + offset, results, recv_row + offset)
                next_rows[sender] += count
            recv_row += count


@cache
def make_sum_kernel(dtype: np.dtype, weight_dtype: np.dtype) -> Any:
    total_dtype, widen, narrow = get_accumulator_spec(dtype)
    total_type, widen_weight = total_dtype.type, get_accumulator_spec(weight_dtype)[1]

    def add_row(totals: Any, weight: Any, source: Any, row: int) -> None:
        for column in range(len(totals)):
            totals[column] += weight * widen(source[row, column])

    @shmem.kernel(writes=("out", "totals"), boundscheck=False)
    def moe_sum(
        block: int,
        n_blocks: int,
        out: Any,
        totals: Any,
        recv_buffer: Any,
        results: Any,
        weights: Any,
        origins: Any,
    ) -> None:
        for token in range(origins.shape[0]):
            for column in range(len(totals)):
                totals[column] = 0
            for choice in range(origins.shape[1]):
                weight = total_type(widen_weight(weights[token, choice]))
                origin = origins[token, choice]
                if origin < 0:
                    add_row(totals, weight, results, ~origin)
                else:
                    add_row(totals, weight, recv_buffer, origin)
            for column in range(len(totals)):
                out[token, column] = narrow(totals[column])

    return moe_sum
