"""Sequentially consistent hardware atomics on one element of a symmetric array.

All take integers of any width. All but the bitwise operations and compare-and-swap also take
float32 and float64. A non-blocking form has stored the old value in `fetch` when it returns.
"""

from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.rma import ABSENT, Atomic, RmaOpcode
from shmem.api.teams import Ctx, get_world_pe
from shmem.job.lifecycle import get_current_job
from shmem.rma.operations import FenceOperation
from shmem.rma.transfers import make_atomic
from shmem.rma.validation import check_single_element, parse_choice
from shmem.scheduling.operands import parse_operand
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.stream import submit_operations

__all__ = [
    "atomic_add", "atomic_and", "atomic_compare_swap", "atomic_compare_swap_nbi", "atomic_fetch",
    "atomic_fetch_add", "atomic_fetch_add_nbi", "atomic_fetch_and", "atomic_fetch_and_nbi",
    "atomic_fetch_inc", "atomic_fetch_inc_nbi", "atomic_fetch_nbi", "atomic_fetch_op",
    "atomic_fetch_op_nbi", "atomic_fetch_or", "atomic_fetch_or_nbi", "atomic_fetch_xor",
    "atomic_fetch_xor_nbi", "atomic_inc", "atomic_op", "atomic_or", "atomic_set", "atomic_swap",
    "atomic_swap_nbi", "atomic_xor",
]  # fmt: skip

_UPDATE = RmaOpcode.UPDATE
_SET, _ADD, _AND, _OR, _XOR, _COMPARE_SWAP, _FETCH = Atomic
_FETCHING, _NON_FETCHING = True, False  # passed by position, which is faster than a keyword
ATOMIC_OPERATIONS = {"set": _SET, "inc": _ADD, "add": _ADD, "and": _AND, "or": _OR, "xor": _XOR}


def _run_atomic(
    call: str,
    is_fetching: bool,
    operation: Atomic,
    target: np.ndarray,
    value: Any,
    pe: int,
    ctx: Ctx | None,
    fetch: np.ndarray = ABSENT,
    cond: Any = None,
) -> Any:
    if ctx is not None:
        pe = get_world_pe(ctx, pe)
    old_value = dispatch.run_rma(_UPDATE, operation, target, pe, value, cond, fetch)
    if old_value is not None:
        return old_value

    job = get_current_job()
    role = "source" if operation is _FETCH else "target"
    allows_floats = operation in (_SET, _ADD, _FETCH)
    update = make_atomic(
        job, call, role, operation, target, pe, value, cond, allows_floats, is_fetching
    )
    if not is_fetching:
        return submit_operations(job, [update, FenceOperation(update.pe)], None)
    forbid_capture(call)
    if fetch is not ABSENT:
        fetch = parse_operand(job, fetch, f"{call}: fetch", written=True)
        check_single_element(call, "fetch", fetch)
        if fetch.dtype != update.element.dtype:
            raise TypeError(f"{call}: fetch is {fetch.dtype} but {role} is {update.element.dtype}")
    old_value = update.fetch(job)
    FenceOperation(update.pe).run(job)
    if fetch is not ABSENT:
        fetch[...] = old_value
    return old_value.item()


def _parse_op(call: str, op: str, value: Any) -> tuple[Atomic, Any]:
    return parse_choice(call, "op", op, ATOMIC_OPERATIONS), 1 if op.lower() == "inc" else value


def atomic_op(target: np.ndarray, value: Any, op: str, pe: int, ctx: Ctx | None = None) -> None:
    """Apply the atomic `op`: "set", "inc" (which ignores `value`), "add", "and", "or" or "xor"."""
    operation, value = _parse_op("atomic_op", op, value)
    _run_atomic("atomic_op", _NON_FETCHING, operation, target, value, pe, ctx)


def atomic_fetch_op(
    target: np.ndarray, value: Any, op: str, pe: int, ctx: Ctx | None = None
) -> Any:
    """Run `atomic_op`, and return the old value."""
    operation, value = _parse_op("atomic_fetch_op", op, value)
    return _run_atomic("atomic_fetch_op", _FETCHING, operation, target, value, pe, ctx)


def atomic_fetch_op_nbi(
    fetch: np.ndarray, target: np.ndarray, value: Any, op: str, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_op`, and store the old value in `fetch`."""
    operation, value = _parse_op("atomic_fetch_op_nbi", op, value)
    _run_atomic("atomic_fetch_op_nbi", _FETCHING, operation, target, value, pe, ctx, fetch)


def atomic_fetch(source: np.ndarray, pe: int, ctx: Ctx | None = None) -> Any:
    """Return the value of `pe`'s copy of `source`."""
    return _run_atomic("atomic_fetch", _FETCHING, _FETCH, source, None, pe, ctx)


def atomic_fetch_nbi(
    fetch: np.ndarray, source: np.ndarray, pe: int, ctx: Ctx | None = None
) -> None:
    """Store the value of `pe`'s copy of `source` in `fetch`."""
    _run_atomic("atomic_fetch_nbi", _FETCHING, _FETCH, source, None, pe, ctx, fetch)


def atomic_compare_swap(
    target: np.ndarray, cond: Any, value: Any, pe: int, ctx: Ctx | None = None
) -> Any:
    """Set `pe`'s copy of `target` to `value` if it equals `cond`. Return the old value."""
    return _run_atomic(
        "atomic_compare_swap", _FETCHING, _COMPARE_SWAP, target, value, pe, ctx, ABSENT, cond
    )


def atomic_compare_swap_nbi(
    fetch: np.ndarray, target: np.ndarray, cond: Any, value: Any, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_compare_swap`, and store the old value in `fetch`."""
    _run_atomic(
        "atomic_compare_swap_nbi", _FETCHING, _COMPARE_SWAP, target, value, pe, ctx, fetch, cond
    )


def atomic_set(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> None:
    """Set `pe`'s copy of `target` to `value`."""
    _run_atomic("atomic_set", _NON_FETCHING, _SET, target, value, pe, ctx)


def atomic_swap(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> Any:
    """Run `atomic_set`, and return the old value."""
    return _run_atomic("atomic_swap", _FETCHING, _SET, target, value, pe, ctx)


def atomic_swap_nbi(
    fetch: np.ndarray, target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_set`, and store the old value in `fetch`."""
    _run_atomic("atomic_swap_nbi", _FETCHING, _SET, target, value, pe, ctx, fetch)


def atomic_inc(target: np.ndarray, pe: int, ctx: Ctx | None = None) -> None:
    """Add 1 to `pe`'s copy of `target`."""
    _run_atomic("atomic_inc", _NON_FETCHING, _ADD, target, 1, pe, ctx)


def atomic_fetch_inc(target: np.ndarray, pe: int, ctx: Ctx | None = None) -> Any:
    """Run `atomic_inc`, and return the old value."""
    return _run_atomic("atomic_fetch_inc", _FETCHING, _ADD, target, 1, pe, ctx)


def atomic_fetch_inc_nbi(
    fetch: np.ndarray, target: np.ndarray, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_inc`, and store the old value in `fetch`."""
    _run_atomic("atomic_fetch_inc_nbi", _FETCHING, _ADD, target, 1, pe, ctx, fetch)


def atomic_add(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> None:
    """Add `value` to `pe`'s copy of `target`. Integers wrap around."""
    _run_atomic("atomic_add", _NON_FETCHING, _ADD, target, value, pe, ctx)


def atomic_fetch_add(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> Any:
    """Run `atomic_add`, and return the old value."""
    return _run_atomic("atomic_fetch_add", _FETCHING, _ADD, target, value, pe, ctx)


def atomic_fetch_add_nbi(
    fetch: np.ndarray, target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_add`, and store the old value in `fetch`."""
    _run_atomic("atomic_fetch_add_nbi", _FETCHING, _ADD, target, value, pe, ctx, fetch)


def atomic_and(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> None:
    """Replace `pe`'s copy of `target` with its bitwise AND with `value`."""
    _run_atomic("atomic_and", _NON_FETCHING, _AND, target, value, pe, ctx)


def atomic_fetch_and(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> Any:
    """Run `atomic_and`, and return the old value."""
    return _run_atomic("atomic_fetch_and", _FETCHING, _AND, target, value, pe, ctx)


def atomic_fetch_and_nbi(
    fetch: np.ndarray, target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_and`, and store the old value in `fetch`."""
    _run_atomic("atomic_fetch_and_nbi", _FETCHING, _AND, target, value, pe, ctx, fetch)


def atomic_or(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> None:
    """Replace `pe`'s copy of `target` with its bitwise OR with `value`."""
    _run_atomic("atomic_or", _NON_FETCHING, _OR, target, value, pe, ctx)


def atomic_fetch_or(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> Any:
    """Run `atomic_or`, and return the old value."""
    return _run_atomic("atomic_fetch_or", _FETCHING, _OR, target, value, pe, ctx)


def atomic_fetch_or_nbi(
    fetch: np.ndarray, target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_or`, and store the old value in `fetch`."""
    _run_atomic("atomic_fetch_or_nbi", _FETCHING, _OR, target, value, pe, ctx, fetch)


def atomic_xor(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> None:
    """Replace `pe`'s copy of `target` with its bitwise XOR with `value`."""
    _run_atomic("atomic_xor", _NON_FETCHING, _XOR, target, value, pe, ctx)


def atomic_fetch_xor(target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None) -> Any:
    """Run `atomic_xor`, and return the old value."""
    return _run_atomic("atomic_fetch_xor", _FETCHING, _XOR, target, value, pe, ctx)


def atomic_fetch_xor_nbi(
    fetch: np.ndarray, target: np.ndarray, value: Any, pe: int, ctx: Ctx | None = None
) -> None:
    """Run `atomic_xor`, and store the old value in `fetch`."""
    _run_atomic("atomic_fetch_xor_nbi", _FETCHING, _XOR, target, value, pe, ctx, fetch)
