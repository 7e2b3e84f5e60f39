"""Run-time scalars: constants of a kernel that change too often to be compiled into its code.

Each launch carries a buffer with their values. `compute.compiler.scalars` reads it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

SLOT_BYTES = 16  # for each number in the buffer
# Up to this many values of a variable get specialized code, which may be faster.
_MAX_SPECIALIZATIONS = 8
_NUMBER_TYPES = frozenset([bool, int, float, complex, *(np.dtype(c).type for c in "?bhilBHILfdFD")])
_INT64_LIMIT = 1 << 63

_compiled_values: defaultdict[Hashable, set[str]] = defaultdict(set)


@dataclass(eq=False)
class RuntimeScalar:
    """The placeholder for a number or a tuple of numbers, which starts at `offset` in the buffer.

    It cannot be compared, so that Numba cannot prune a branch based on it.
    """

    value: Any
    offset: int

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError("the value of a run-time scalar is unknown at compile time")

    __eq__ = __bool__
    __hash__ = object.__hash__


def flatten_tuples(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from flatten_tuples(item)
    else:
        yield value


def describe_types(value: Any) -> object:
    items = list(map(describe_types, value)) if isinstance(value, tuple) else None
    return type(value).__name__, getattr(value, "_fields", None), items


def _is_number(value: Any) -> bool:
    is_in_range = type(value) is not int or -_INT64_LIMIT < value < _INT64_LIMIT
    return type(value) in _NUMBER_TYPES and is_in_range


def record_value(variable: Hashable, value: object) -> bool:
    """Count the distinct values of `variable`, and return whether to pass `value` at run time."""
    if not all(map(_is_number, flatten_tuples(value))):
        return False
    values = _compiled_values[variable]
    if len(values) <= _MAX_SPECIALIZATIONS:
        values.add(repr(value))
    return len(values) > _MAX_SPECIALIZATIONS


def pack_numbers(value: object) -> bytes:
    slots = (np.array(number).tobytes() for number in flatten_tuples(value))
    return b"".join(slot.ljust(SLOT_BYTES, b"\0") for slot in slots)
