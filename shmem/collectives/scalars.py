"""The reduction of scalars. Each travels with its type, which may differ between PEs."""

import marshal
import operator
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any

import numpy as np

from shmem.abi.call_names import OPERATORS
from shmem.collectives.frames import FrameCall, exchange_frames
from shmem.collectives.team_handle import TeamHandle
from shmem.collectives.validation import parse_operator
from shmem.jit.reductions import combine_sources
from shmem.scheduling.arguments import parse_dtype

_CALLS = frozendict({op: FrameCall("allreduce_value", operator=op) for op in OPERATORS})
_PYTHON_TYPES = (bool, int, float, complex)
_PYTHON_FUNCTIONS: Mapping[str, Callable[[Any, Any], Any]] = frozendict(
    {"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    sum=operator.add,
    avg=operator.add,
    prod=operator.mul,
    max=lambda a, b: a if a > b or a != a else b,  # a NaN wins
    min=lambda a, b: a if a < b or a != a else b,
)


def reduce_scalar(value: Any, op: Any, team: TeamHandle | None) -> Any:
    if type(value) not in _PYTHON_TYPES:
        value = _parse_scalar(value)
    scalar_type: Any = type(value)
    call = _get_call(scalar_type, op if isinstance(op, str) else parse_operator(op, np.dtype(int)))
    if isinstance(value, np.generic):
        value = type(value).__name__, value.tobytes()
    values = exchange_frames(call, marshal.dumps(value), None, team, marshal.loads)

    op, types = call.operator, set(map(type, values))
    if tuple in types or complex in types or types == {bool}:
        return _reduce_with_numpy(values, op, returns_python=tuple not in types)
    result = reduce(_PYTHON_FUNCTIONS[op], values)
    if float in types:
        return result / len(values) if op == "avg" else float(result)
    return result // len(values) if op == "avg" else int(result)


def _parse_scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray) and value.shape == ():
        return _parse_scalar(value[()])
    for python_type in _PYTHON_TYPES:
        if isinstance(value, python_type):
            return python_type(value)  # type: ignore[arg-type]
    raise TypeError(
        f"allreduce_value: value must be a Python or NumPy number, not {type(value).__name__}. "
        "Use allreduce for an array."
    )


@cache
def _get_call(scalar_type: type, op: str) -> FrameCall:
    return _CALLS[parse_operator(op, np.dtype(scalar_type))]


def _reduce_with_numpy(values: list[Any], op: str, returns_python: bool) -> Any:
    operands = [
        np.frombuffer(value[1], parse_dtype(value[0])) if type(value) is tuple else value
        for value in values
    ]
    dtype = np.result_type(*operands)
    with np.errstate(all="ignore"):
        sources = [np.array(operand, dtype, ndmin=1) for operand in operands]
        result = combine_sources(sources, op).astype(dtype)[0]
    return result.item() if returns_python else result
