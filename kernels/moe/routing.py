"""Mixture of experts: send tokens to their experts' PEs, and bring the weighted results back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import empty

import shmem
from shmem.kernels.moe import loops
from shmem.kernels.moe.loops import BAD_EXPERT, BAD_TOKEN, CAPACITY, PAIR_COUNTS
from shmem.kernels.operands import (
    Array,
    as_integer,
    as_matrix,
    as_operands,
    as_out,
    get_accumulator_spec,
    get_team_size,
    is_half,
    is_numeric,
    make_allocator,
)

MAX_EXPERTS = 1 << 20
_WORD = np.dtype(np.int64)
_UNLIMITED = (1 << 63) - 1
# Staging a smaller buffer costs less than looking up scratch.
_make_allocator = partial(make_allocator, min_scratch_bytes=32 << 10)
_PLAIN_OUT_TYPES = np.ndarray, type(None)
_SEND_SLOT, _RECV_SLOT = "moe send", "moe receive"
type _Allocator = Callable[[], np.ndarray]


@dataclass(eq=False, slots=True)
class Dispatch:
    """The tokens that this PE received, and their routing. Each replay refills the arrays."""

    tokens: Any  # rows by local expert, then by sender, then in the sender's order
    counts: np.ndarray  # the row count of each local expert
    team: shmem.Team | None
    _rank: int
    _table: np.ndarray
    _transfer_counts: np.ndarray
    _origins: np.ndarray


class _DispatchPlan(NamedTuple):
    per_pe: int
    capacity: int  # the rows of `out`
    header_size: int
    make_send_buffer: _Allocator
    make_recv_buffer: _Allocator
    out_overlaps: bool
    is_deferred: bool


@shmem.layout_cache
def _plan_dispatch(
    tokens: Any, experts: Any, per_pe: Any, out: Any, n_pes: int, stream: Any
) -> _DispatchPlan:
    call = "moe_dispatch"
    tokens, experts = as_matrix(call, "tokens", tokens), as_matrix(call, "experts", experts)
    per_pe = as_integer(call, "experts_per_pe", per_pe)
    if not 1 <= per_pe <= MAX_EXPERTS // n_pes:
        raise ValueError(
            f"{call}: experts_per_pe must be from 1 to {MAX_EXPERTS // n_pes}, not {per_pe}"
        )
    if experts.dtype.kind not in "iu":
        raise TypeError(f"{call}: experts must hold integers, not {experts.dtype}")
    dtype = tokens.dtype
    if not is_numeric(dtype) or dtype.char in "gG" or not dtype.isnative:
        raise TypeError(f"{call}: tokens must hold native numbers, and no long double, not {dtype}")
    if len(experts) != len(tokens):
        raise ValueError(f"{call}: experts has {len(experts)} rows, but tokens has {len(tokens)}")
    capacity, is_deferred = _UNLIMITED, stream is not None or shmem.is_capturing()
    if out is not None:
        capacity = len(as_matrix(call, "out", out))
        as_out(call, out, (capacity, tokens.shape[1]), dtype)
    elif is_deferred:
        raise ValueError(f"{call}: out is required with a stream or during capture")
    max_sent, width = len(tokens) * min(experts.shape[1], n_pes - 1), tokens.shape[1]
    return _DispatchPlan(
        per_pe,
        capacity,
        PAIR_COUNTS + n_pes * (2 + per_pe),
        _make_allocator((max_sent, width), dtype, stream, _SEND_SLOT),
        _make_allocator((capacity, width), dtype, stream, _RECV_SLOT),
        out is not None and shmem.may_overlap(out, tokens),
        is_deferred,
    )


@shmem.collective_call
def moe_dispatch(
    tokens: Array,
    experts: Array,
    experts_per_pe: int,
    out: Array | None = None,
    team: shmem.Team | None = None,
    stream: shmem.Stream | None = None,
) -> Dispatch:
    """Send row t of `tokens` to each expert in row t of `experts`.

    Expert e lives on member `e // experts_per_pe`. Received rows fill the start of `out`,
    which streams and graphs require. Without `out`, the result has exactly the received rows.
    """
    n_pes, rank = get_team_size(team), (team or shmem).my_pe()
    if not type(tokens) is type(experts) is np.ndarray or type(out) not in _PLAIN_OUT_TYPES:
        tokens, experts, out = as_operands("moe_dispatch", tokens=tokens, experts=experts, out=out)
    plan = _plan_dispatch(tokens, experts, experts_per_pe, out, n_pes, stream)
    per_pe, capacity, header_size, make_send_buffer, make_recv_buffer, overlaps, is_deferred = plan
    n_tokens, top_k = experts.shape
    if overlaps:
        tokens = _copy_to_scratch(tokens, stream, "moe rows")
    table, header = empty((n_pes, header_size), _WORD), empty(header_size, _WORD)
    send_buffer = make_send_buffer()
    sent_rows = empty((len(send_buffer), top_k), _WORD)
    loops.moe_count(header, experts, per_pe, n_pes, capacity, blocks=1, stream=stream)

    if is_deferred:
        table[rank, CAPACITY] = -1  # marks a dispatch that has not run
    shmem.allgather(table, header, team, stream)
    if is_deferred:
        _check_routing_kernel(table, per_pe, stream=stream)
    counts, transfers = np.zeros(per_pe, _WORD), empty((4, n_pes), _WORD)
    origins, cursors = empty((n_tokens, top_k), _WORD), empty((4, n_pes * per_pe), _WORD)
    try:
        loops.moe_pack(
            send_buffer, sent_rows, origins, cursors, transfers, counts, table, tokens, experts,
            rank, blocks=1, stream=stream,
        )  # fmt: skip
    except IndexError:
        _check_routing(table, per_pe)
        raise

    if out is None:
        out = empty((sum(counts.tolist()), tokens.shape[1]), tokens.dtype)
        make_recv_buffer = _make_allocator(out.shape, out.dtype, stream, _RECV_SLOT)
    recv_buffer, recv_rows = make_recv_buffer(), empty((len(out), top_k), _WORD)
    send_counts, recv_counts = transfers[loops.TOKENS_OUT], transfers[loops.TOKENS_IN]
    shmem.alltoallv(recv_rows, sent_rows, send_counts, recv_counts, None, None, team, stream)
    shmem.alltoallv(recv_buffer, send_buffer, send_counts, recv_counts, None, None, team, stream)
    loops.moe_unpack(
        out, recv_buffer, recv_rows, transfers, tokens, origins, blocks=1, stream=stream
    )
    return Dispatch(out, counts, team, rank, table, transfers, origins)


def _check_routing(table: np.ndarray, per_pe: int) -> None:
    """Raise the error that `moe_pack` detects. All members have `table`, so all raise or none."""
    n_pes = len(table)
    fields = table[:, : PAIR_COUNTS + n_pes].T.tolist()
    recv_counts = list(map(sum, fields[PAIR_COUNTS:]))
    for member, token in enumerate(fields[BAD_TOKEN]):
        if token >= 0:
            raise ValueError(
                f"moe_dispatch: token {token} of member {member} names expert "
                f"{fields[BAD_EXPERT][member]}, but the experts are 0 to {n_pes * per_pe - 1}"
            ) from None
    for member, capacity in enumerate(fields[CAPACITY]):
        if recv_counts[member] > capacity:
            raise ValueError(
                f"moe_dispatch: member {member} is sent {recv_counts[member]} rows, but its out "
                f"has {capacity}. Pass a larger out."
            ) from None


_check_routing_kernel = shmem.kernel(_check_routing, host=True, writes=())


def _copy_to_scratch(array: Any, stream: shmem.Stream | None, slot: str) -> Any:
    copy = shmem.scratch(array.shape, array.dtype, stream, slot)
    shmem.copy(copy, array, stream)
    return copy


class _CombinePlan(NamedTuple):
    shape: tuple[int, int]
    make_send_buffer: _Allocator
    make_recv_buffer: _Allocator
    sum_kernel: Any
    totals_dtype: np.dtype
    out_overlaps: bool


@shmem.layout_cache
def _plan_combine(
    results: Any, weights: Any, origins: np.ndarray, out: Any, stream: Any
) -> _CombinePlan:
    call = "moe_combine"
    results, weights = as_matrix(call, "results", results), as_matrix(call, "weights", weights)
    for parameter, dtype in (("results", results.dtype), ("weights", weights.dtype)):
        if not ((dtype.char in "fd" or is_half(dtype)) and dtype.isnative):
            raise TypeError(
                f"{call}: {parameter} must be float16, bfloat16, float32 or float64, not {dtype}"
            )
    if weights.shape != origins.shape:
        raise ValueError(
            f"{call}: weights has shape {weights.shape}, but the dispatch's experts had "
            f"{origins.shape}"
        )
    shape, dtype, overlaps = (len(origins), results.shape[1]), results.dtype, False
    if out is not None:
        as_out(call, out, shape, dtype)
        overlaps = shmem.may_overlap(out, results) or shmem.may_overlap(out, weights)
    return _CombinePlan(
        shape,
        _make_allocator((len(results), shape[1]), dtype, stream, _SEND_SLOT),
        _make_allocator((origins.size, shape[1]), dtype, stream, _RECV_SLOT),
        loops.make_sum_kernel(dtype, weights.dtype),
        get_accumulator_spec(dtype)[0],
        overlaps,
    )


@shmem.collective_call
def moe_combine(
    results: Array,
    weights: Array,
    dispatch: Dispatch,
    out: Array | None = None,
    team: shmem.Team | None = None,
    stream: shmem.Stream | None = None,
) -> Any:
    """Set row t of `out` to the sum, over choices k, of `weights[t, k]` times the pair's result.

    Row r of `results` is the expert's output for row r of `dispatch.tokens`.
    """
    if not isinstance(dispatch, Dispatch):
        raise TypeError(
            f"moe_combine: dispatch must be a result of moe_dispatch, not {type(dispatch).__name__}"
        )
    if team is None:
        team = dispatch.team
    elif team is not dispatch.team:
        get_team_size(team)  # validates `team`
        if team != (dispatch.team or shmem.TEAM_WORLD):
            raise ValueError("moe_combine: team must be dispatch.team")
    table, transfers, origins = dispatch._table, dispatch._transfer_counts, dispatch._origins
    passed_out = out
    if not type(results) is type(weights) is np.ndarray or type(out) not in _PLAIN_OUT_TYPES:
        results, weights, out = as_operands(
            "moe_combine", results=results, weights=weights, out=out
        )
    plan = _plan_combine(results, weights, origins, out, stream)
    shape, make_send_buffer, make_recv_buffer, sum_kernel, totals_dtype, out_overlaps = plan
    if out is None:
        out = empty(shape, results.dtype)
    elif out_overlaps:
        results = _copy_to_scratch(results, stream, "moe rows")
        weights = _copy_to_scratch(weights, stream, "moe weights")
    send_buffer, recv_buffer = make_send_buffer(), make_recv_buffer()
    next_rows, rank = empty(len(table), _WORD), dispatch._rank
    loops.moe_return(send_buffer, next_rows, results, table, rank, blocks=1, stream=stream)
    send_counts, recv_counts = transfers[loops.RESULTS_OUT], transfers[loops.RESULTS_IN]
    shmem.alltoallv(recv_buffer, send_buffer, send_counts, recv_counts, None, None, team, stream)
    totals = empty(shape[1], totals_dtype)
    sum_kernel(out, totals, recv_buffer, results, weights, origins, blocks=1, stream=stream)
    return out if passed_out is None else passed_out
