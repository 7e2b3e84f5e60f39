"""Waiting for and testing integers in this PE's copy of a symmetric array.

`cmp` is a CMP constant, its name or its operator, such as ">=". An element with a nonzero entry in
`status` is excluded. The vector forms compare each element with its own entry of `values`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.rma import RmaOpcode, WaitCondition, WaitMode
from shmem.api.openshmem.constants import CMP
from shmem.collectives.validation import is_fortran
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address, get_address_or_zero
from shmem.memory.foreign import try_view_foreign
from shmem.rma.operations import WaitOperation
from shmem.rma.validation import (
    check_atomic_array,
    check_single_element,
    get_remote_operand,
    parse_choice,
    parse_scalar,
)
from shmem.scheduling import recording
from shmem.scheduling.operands import get_flat_view
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.stream import Stream, submit_operations

__all__ = [
    "signal_wait_until", "test", "test_all", "test_all_vector", "test_any", "test_any_vector",
    "test_some", "test_some_vector", "wait_until", "wait_until_all", "wait_until_all_vector",
    "wait_until_any", "wait_until_any_vector", "wait_until_some", "wait_until_some_vector",
]  # fmt: skip

Cmp = int | str
Integers = Sequence[int] | np.ndarray

_TEST, _WAIT = RmaOpcode.TEST, RmaOpcode.WAIT
_ONE, _ALL, _ANY, _SOME = WaitMode
_VECTOR = True  # `is_vector`, passed by position because that is faster
_SYMBOLS = dict(zip(CMP, ["==", "!=", ">", "<=", "<", ">="], strict=True))
COMPARISONS = {key: each for each in CMP for key in (each, _SYMBOLS[each], each.name.lower())}


def _parse_vector(call: str, name: str, argument: object, count: int) -> np.ndarray:
    argument = try_view_foreign(argument)
    # The object dtype keeps NumPy from converting a mix of huge and negative integers to floats.
    vector = np.ravel(argument if isinstance(argument, np.ndarray) else np.array(argument, object))
    if vector.size < count:
        raise ValueError(f"{call}: {name} has {vector.size} entries but needs {count}")
    return vector[:count]


def _parse_values(call: str, argument: object, elements: np.ndarray) -> np.ndarray:
    vector = _parse_vector(call, "values", argument, elements.size)
    if np.can_cast(vector.dtype, elements.dtype):
        return vector.astype(elements.dtype)
    values = [parse_scalar(call, "an entry of values", each, elements.dtype) for each in vector]
    return np.array(values, elements.dtype)


def _make_wait(
    call: str, mode: WaitMode, ivars: object, cmp: Cmp, value: Any, status: Any, is_vector: bool
) -> WaitOperation:
    job = get_current_job()
    comparison = parse_choice(call, "cmp", cmp, COMPARISONS)
    role = "ivar" if mode is _ONE else "ivars"
    elements = get_remote_operand(job, ivars, f"{call}: {role}", job.pe)
    check_atomic_array(call, role, elements)
    if mode is _ONE:
        check_single_element(call, role, elements)
    if is_fortran(elements) and mode is _ALL and status is None and not is_vector:
        elements = elements.T
    flat = get_flat_view(f"{call}: {role}", elements)
    if is_vector:
        values = _parse_values(call, value, flat)
    else:
        values = parse_scalar(call, "value", value, flat.dtype)
    mask = None if status is None else _parse_vector(call, "status", status, flat.size).astype(bool)
    indices = np.empty(flat.size if mode is _SOME else 0, np.int64)
    condition = WaitCondition(
        mode=mode,
        comparison=comparison,
        dtype=id(flat.dtype),
        count=flat.size,
        elements=get_address(flat),
        element_stride=flat.strides[0],
        values=get_address(values),
        value_stride=values.itemsize if is_vector else 0,
        excluded=get_address_or_zero(mask),
        excluded_width=mask is not None,
        indices=get_address(indices),
    )
    label = f"{call}({_SYMBOLS[comparison]} {'values' if is_vector else values.item()})"
    return WaitOperation(call, label, condition, flat, indices, (values, mask))


def _test_or_wait(
    call: str,
    action: RmaOpcode,
    mode: WaitMode,
    ivars: np.ndarray,
    cmp: Cmp,
    value: Any,
    status: Integers | None = None,
    is_vector: bool = False,
    stream: Stream | None = None,
) -> Any:
    if type(status) is list:
        status = np.array(status)
    if stream is None:
        cmp_code = COMPARISONS.get(cmp) if type(cmp) is str else cmp
        indices: Any = None
        if mode is _SOME:
            ivars = ivars if type(ivars) is np.ndarray else try_view_foreign(ivars)
            indices = np.empty(np.size(ivars), np.int64)
        result = dispatch.run_rma(action, mode, ivars, cmp_code, value, is_vector, status, indices)
        if result is not None:
            if indices is not None:
                return indices[:result].tolist()
            return None if mode is _ANY and result < 0 else result

    job = get_current_job()
    wait = _make_wait(call, mode, ivars, cmp, value, status, is_vector)
    if action is _WAIT and mode is _ONE and (stream is not None or recording.state.recording):
        return submit_operations(job, [wait], stream)
    forbid_capture(call)
    is_satisfied = wait.test()
    if action is _WAIT and not is_satisfied:
        wait.run(job)
    result = wait.condition.result
    if mode is _SOME:
        return wait.indices[:result].tolist()
    if mode is _ANY:
        return None if result < 0 else result
    if action is _TEST:
        return is_satisfied
    return result % (1 << 64) if wait.elements.dtype.kind == "u" else result


def wait_until(ivar: np.ndarray, cmp: Cmp, value: int, stream: Stream | None = None) -> None:
    """Wait until the one-element array `ivar` satisfies `cmp` with `value`."""
    _test_or_wait("wait_until", _WAIT, _ONE, ivar, cmp, value, stream=stream)


def signal_wait_until(
    signal: np.ndarray, cmp: Cmp, value: int, stream: Stream | None = None
) -> Any:
    """Run `wait_until`, and return the satisfying value; None on a stream or during capture."""
    return _test_or_wait("signal_wait_until", _WAIT, _ONE, signal, cmp, value, stream=stream)


def test(ivar: np.ndarray, cmp: Cmp, value: int) -> bool:
    """Return whether the one-element array `ivar` satisfies `cmp` with `value`."""
    return _test_or_wait("test", _TEST, _ONE, ivar, cmp, value)


def wait_until_all(ivars: np.ndarray, cmp: Cmp, value: int, status: Integers | None = None) -> None:
    """Wait until each element of `ivars` has satisfied `cmp` with `value`."""
    _test_or_wait("wait_until_all", _WAIT, _ALL, ivars, cmp, value, status)


def wait_until_all_vector(
    ivars: np.ndarray, cmp: Cmp, values: Integers, status: Integers | None = None
) -> None:
    """Run `wait_until_all` with one entry of `values` per element."""
    _test_or_wait("wait_until_all_vector", _WAIT, _ALL, ivars, cmp, values, status, _VECTOR)


def wait_until_any(
    ivars: np.ndarray, cmp: Cmp, value: int, status: Integers | None = None
) -> int | None:
    """Wait until an element satisfies `cmp`, and return its index; None if all are excluded."""
    return _test_or_wait("wait_until_any", _WAIT, _ANY, ivars, cmp, value, status)


def wait_until_any_vector(
    ivars: np.ndarray, cmp: Cmp, values: Integers, status: Integers | None = None
) -> int | None:
    """Run `wait_until_any` with one entry of `values` per element."""
    return _test_or_wait("wait_until_any_vector", _WAIT, _ANY, ivars, cmp, values, status, _VECTOR)


def wait_until_some(
    ivars: np.ndarray, cmp: Cmp, value: int, status: Integers | None = None
) -> list[int]:
    """Wait until an element satisfies `cmp`, and return the indices of all that do."""
    return _test_or_wait("wait_until_some", _WAIT, _SOME, ivars, cmp, value, status)


def wait_until_some_vector(
    ivars: np.ndarray, cmp: Cmp, values: Integers, status: Integers | None = None
) -> list[int]:
    """Run `wait_until_some` with one entry of `values` per element."""
    return _test_or_wait(
        "wait_until_some_vector", _WAIT, _SOME, ivars, cmp, values, status, _VECTOR
    )


def test_all(ivars: np.ndarray, cmp: Cmp, value: int, status: Integers | None = None) -> bool:
    """Return whether all elements of `ivars` satisfy `cmp` with `value`."""
    return _test_or_wait("test_all", _TEST, _ALL, ivars, cmp, value, status)


def test_all_vector(
    ivars: np.ndarray, cmp: Cmp, values: Integers, status: Integers | None = None
) -> bool:
    """Run `test_all` with one entry of `values` per element."""
    return _test_or_wait("test_all_vector", _TEST, _ALL, ivars, cmp, values, status, _VECTOR)


def test_any(ivars: np.ndarray, cmp: Cmp, value: int, status: Integers | None = None) -> int | None:
    """Return the index of an element of `ivars` that satisfies `cmp` with `value`, or None."""
    return _test_or_wait("test_any", _TEST, _ANY, ivars, cmp, value, status)


def test_any_vector(
    ivars: np.ndarray, cmp: Cmp, values: Integers, status: Integers | None = None
) -> int | None:
    """Run `test_any` with one entry of `values` per element."""
    return _test_or_wait("test_any_vector", _TEST, _ANY, ivars, cmp, values, status, _VECTOR)


def test_some(ivars: np.ndarray, cmp: Cmp, value: int, status: Integers | None = None) -> list[int]:
    """Return the indices of the elements of `ivars` that satisfy `cmp` with `value`."""
    return _test_or_wait("test_some", _TEST, _SOME, ivars, cmp, value, status)


def test_some_vector(
    ivars: np.ndarray, cmp: Cmp, values: Integers, status: Integers | None = None
) -> list[int]:
    """Run `test_some` with one entry of `values` per element."""
    return _test_or_wait("test_some_vector", _TEST, _SOME, ivars, cmp, values, status, _VECTOR)
