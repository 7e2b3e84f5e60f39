"""Signals: integers that notify a PE that data has arrived.

Any symmetric array of one integer is a valid signal. `signal_wait_until` is in `waits`.
"""

from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.rma import ABSENT, Atomic, RmaOpcode
from shmem.api.memory import free, zeros
from shmem.api.openshmem.constants import SIGNAL
from shmem.api.teams import Ctx, get_world_pe
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.rma.operations import FenceOperation
from shmem.rma.transfers import make_atomic, make_rma_operations
from shmem.rma.validation import parse_choice
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.operands import Operand
from shmem.scheduling.operation import Operation
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.stream import Stream, submit_operations

__all__ = [
    "del_signal", "new_signal", "put_signal", "put_signal_nbi", "signal_add", "signal_fetch",
    "signal_op", "signal_set",
]  # fmt: skip

_PUT_SIGNAL, _SIGNAL, _UPDATE = RmaOpcode.PUT_SIGNAL, RmaOpcode.SIGNAL, RmaOpcode.UPDATE
_SET, _ADD, _FETCH = Atomic.SET, Atomic.ADD, Atomic.FETCH
SIGNAL_OPERATIONS = {key: Atomic(each) for each in SIGNAL for key in (each, each.name.lower())}


@collective_call
def new_signal() -> np.ndarray:
    """Return a symmetric uint64 initialized to 0. Collective."""
    return zeros(1, np.uint64)


@collective_call
def del_signal(signal: np.ndarray) -> None:
    """Free `signal`. Collective."""
    free(signal)


def _make_signal_ops(
    job: Job, call: str, signal: np.ndarray, value: int, sigop: int | str, pe: int
) -> list[Operation]:
    operation = parse_choice(call, "sigop", sigop, SIGNAL_OPERATIONS)
    update = make_atomic(job, call, "signal", operation, signal, pe, value)
    return [update, FenceOperation(update.pe)]


def _update_signal(
    call: str,
    signal: np.ndarray,
    value: int,
    sigop: Any,
    pe: int,
    ctx: Ctx | None,
    stream: Stream | None,
) -> None:
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if stream is not None or dispatch.run_rma(_SIGNAL, pe, signal, value, sigop) is None:
        job = get_current_job()
        submit_operations(job, _make_signal_ops(job, call, signal, value, sigop, pe), stream)


def signal_op(
    signal: np.ndarray,
    value: int,
    sigop: int | str,
    pe: int,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Set or add `value` in `pe`'s copy of `signal`, after all earlier writes of this thread."""
    if ctx is None and stream is None and dispatch.run_rma(_SIGNAL, pe, signal, value, sigop):
        return  # a further call would add a quarter to the time
    _update_signal("signal_op", signal, value, sigop, pe, ctx, stream)


def signal_set(
    signal: np.ndarray, value: int, pe: int, ctx: Ctx | None = None, stream: Stream | None = None
) -> None:
    """Run `signal_op` with `SIGNAL_SET`."""
    _update_signal("signal_set", signal, value, _SET, pe, ctx, stream)


def signal_add(
    signal: np.ndarray, value: int, pe: int, ctx: Ctx | None = None, stream: Stream | None = None
) -> None:
    """Run `signal_op` with `SIGNAL_ADD`."""
    _update_signal("signal_add", signal, value, _ADD, pe, ctx, stream)


def put_signal(
    target: np.ndarray,
    source: Operand,
    pe: int,
    signal: np.ndarray,
    value: int,
    sigop: int | str,
    size: int | None = None,
    ctx: Ctx | None = None,
    stream: Stream | None = None,
) -> None:
    """Run `put` and then `signal_op`. A PE that observes the signal also observes the data."""
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    if (
        stream is not None
        or dispatch.run_rma(_PUT_SIGNAL, target, source, pe, size, signal, value, sigop) is None
    ):
        job = get_current_job()
        operations = make_rma_operations(job, "put_signal", target, source, pe, size, is_put=True)
        operations += _make_signal_ops(job, "put_signal", signal, value, sigop, pe)
        submit_operations(job, operations, stream)


put_signal_nbi = put_signal


def signal_fetch(signal: np.ndarray) -> int:
    """Return the value of this PE's copy of `signal`."""
    value: int = dispatch.run_rma(_UPDATE, _FETCH, signal, ABSENT, None, None, ABSENT)
    if value is None:
        job, call = get_current_job(), "signal_fetch"
        forbid_capture(call)
        operation = make_atomic(job, call, "signal", _FETCH, signal, job.pe, allows_floats=True)
        value = operation.fetch(job).item()
    return value
