"""Reading and writing other PEs' copies of symmetric arrays.

A call is complete when it returns, including the non-blocking forms. With `stream`, it returns
immediately and runs on that stream. Each call first tries the compiled fast path.
"""

from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.rma import ABSENT, Atomic, RmaOpcode
from shmem.api.teams import Ctx, get_world_pe
from shmem.job.lifecycle import get_current_job
from shmem.rma.transfers import issue_transfer
from shmem.rma.validation import check_single_element, parse_scalar
from shmem.scheduling.operands import Operand, parse_operand
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.stream import Stream

__all__ = ["g", "get", "get_nbi", "ibget", "ibput", "iget", "iput", "p", "put", "put_nbi"]

_PUT, _GET, _UPDATE = RmaOpcode.PUT, RmaOpcode.GET, RmaOpcode.UPDATE
_IPUT, _IGET = RmaOpcode.STRIDED_PUT, RmaOpcode.STRIDED_GET
_SET, _FETCH = Atomic.SET, Atomic.FETCH


def put(
    target: np.ndarray,
    source: Operand,
    pe: int,
    size: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Copy `source`, or its first `size` elements, to the start of `pe`'s copy of `target`."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if stream is not None or dispatch.run_rma(_PUT, target, source, pe, size) is None:
        issue_transfer("put", stream, target, source, pe, size, is_put=True)


def get(
    target: Operand,
    source: np.ndarray,
    pe: int,
    size: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Copy `pe`'s copy of `source`, or its first `size` elements, to the start of `target`."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if stream is not None or dispatch.run_rma(_GET, target, source, pe, size) is None:
        issue_transfer("get", stream, target, source, pe, size, is_put=False)


put_nbi, get_nbi = put, get


def iput(
    target: np.ndarray,
    source: Operand,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Put `source[::sst]` into `target[::tst]`: `size` elements, or as many as both hold."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if stream is not None or dispatch.run_rma(_IPUT, target, source, pe, size, tst, sst, 1) is None:
        issue_transfer("iput", stream, target, source, pe, size, (tst, sst), is_put=True)


def iget(
    target: Operand,
    source: np.ndarray,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Get `source[::sst]` into `target[::tst]`: `size` elements, or as many as both hold."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if stream is not None or dispatch.run_rma(_IGET, target, source, pe, size, tst, sst, 1) is None:
        issue_transfer("iget", stream, target, source, pe, size, (tst, sst), is_put=False)


def ibput(
    target: np.ndarray,
    source: Operand,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    bsize: int = 1,
    nblocks: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Run `iput` on `nblocks` blocks of `bsize` elements, which start `sst` and `tst` apart."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if (
        stream is not None
        or dispatch.run_rma(_IPUT, target, source, pe, nblocks, tst, sst, bsize) is None
    ):
        issue_transfer("ibput", stream, target, source, pe, nblocks, (tst, sst), bsize, is_put=True)


def ibget(
    target: Operand,
    source: np.ndarray,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    bsize: int = 1,
    nblocks: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Run `iget` on `nblocks` blocks of `bsize` elements, which start `sst` and `tst` apart."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if (
        stream is not None
        or dispatch.run_rma(_IGET, target, source, pe, nblocks, tst, sst, bsize) is None
    ):
        issue_transfer(
            "ibget", stream, target, source, pe, nblocks, (tst, sst), bsize, is_put=False
        )


def p(
    target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None, stream: Stream | None = None
) -> None:
    """Put the scalar `value` into `pe`'s copy of the one-element array `target`."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if (
        stream is not None
        or dispatch.run_rma(_UPDATE, _SET, target, pe, value, None, ABSENT, _PUT) is None
    ):
        array = parse_operand(get_current_job(), target, "p: target", written=True)
        check_single_element("p", "target", array)
        source = parse_scalar("p", "value", value, array.dtype)
        issue_transfer("p", stream, array, source, pe, is_put=True)


def g(source: np.ndarray, pe: int, ctx: Ctx | None = None) -> Any:
    """Return the value of `pe`'s copy of the one-element array `source`."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    value = dispatch.run_rma(_UPDATE, _FETCH, source, pe, None, None, ABSENT, _GET)
    if value is not None:
        return value
    job = get_current_job()
    forbid_capture("g")
    array = parse_operand(job, source, "g: source")
    check_single_element("g", "source", array)
    result = np.empty((), array.dtype)
    issue_transfer("g", None, result, source, pe, is_put=False)
    return result.item()
