"""The reduce loops, one per dtype and operator, compiled when first used.

A reducer takes `(nbytes, footprint, n_sources, n_targets, *sources, *targets)`, with the footprint
of `ProgramBuilder.copy`. It combines the sources in order, element by element, and stores each
result in every target. It reads an element of every source before it writes that element, so a
target may be a source. The operations do not depend on an element's index, which makes the bits
independent of size, slicing and PE.
"""

from array import array
from collections.abc import Callable
from ctypes import CFUNCTYPE, addressof, c_char_p, c_int64
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from shmem.abi.dtypes import get_number_kind, is_half
from shmem.abi.state import process
from shmem.memory.addresses import get_address, view_bytes
from shmem.system.interrupts import defer_signals

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
}
_Reducer = CFUNCTYPE(c_int64, c_char_p)
_NUMPY_TILE = 8192  # elements: temporaries can be many times larger than the sources
_X87_MANTISSA = 63  # other long doubles are computed by a library that the loops cannot link
_INTEGER_OPERATORS = ("and", "or", "xor", "land", "lor", "lxor")
# These reduce records of a "value" and an "index" to the best value, with its lowest index.
_PAIR_OPERATORS = frozendict(maxloc=np.greater, minloc=np.less)
_UNDEFINED = {
    "b": ("avg",),
    "i": (),
    "u": (),
    "f": _INTEGER_OPERATORS,
    "c": ("max", "min", *_INTEGER_OPERATORS),
}


def check_reduction(dtype: np.dtype, operator: str) -> None:
    kind = get_number_kind(dtype)
    if operator in _PAIR_OPERATORS:
        if dtype.names != ("value", "index"):
            raise TypeError(f"the operator {operator!r} needs pairs, not dtype {dtype}")
        return
    if kind not in _UNDEFINED or (kind == "f" and dtype.itemsize == 1):
        raise TypeError(f"cannot reduce dtype {dtype}: use a bool, integer, float or complex type")
    if operator in _UNDEFINED[kind]:
        raise TypeError(f"the operator {operator!r} is not defined for dtype {dtype}")


def get_identity(dtype: np.dtype, operator: str) -> np.ndarray:
    """Return the identity element of `operator` for `dtype`."""
    kind = get_number_kind(dtype)
    if operator == "avg":
        raise ValueError("an exclusive scan cannot use 'avg': the first PE would average nothing")
    if operator in ("max", "min"):
        lowest, highest = (-np.inf, np.inf) if kind == "f" else (0, 1)
        if kind in "iu":
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(lowest if operator == "max" else highest, dtype)
    return np.array(_UFUNCS[operator].identity).astype(dtype)


@cache
def get_reducer(dtype: np.dtype, operator: str) -> int | Callable[..., None]:
    """Return the address of a vector loop, or a NumPy fallback if the CPU cannot run one."""
    with defer_signals():
        from shmem.jit import loader, reduce_loop
        from shmem.native import ir_helpers

    kind = get_number_kind(dtype)
    number = dtype["value"] if dtype.names else dtype
    if (
        not dtype.isnative
        or (dtype.names and number.char == "g")
        or (dtype.char in "gG" and np.finfo(dtype).nmant != _X87_MANTISSA)
        or (dtype.name == "float16" and not ir_helpers.has_float16_conversion())
    ):
        return partial(_reduce_with_numpy, dtype, operator)
    name = f"{operator}_{number.name}"
    build = partial(defer_signals()(reduce_loop.build_reducer), name, kind, dtype, operator)
    setting = addressof(process) + type(process).streaming_bytes.offset
    return loader.load_library(name, [name], build, {reduce_loop.STREAMING_BYTES: setting})[name]


def reduce_locally(operator: str, target: np.ndarray, source: np.ndarray) -> None:
    """Replace the contiguous `target` by the reduction of `source` and `target`."""
    reducer, address = get_reducer(target.dtype, operator), get_address(target)
    arguments = target.nbytes, 0, 2, 1, get_address(source), address, address
    if callable(reducer):
        reducer(*arguments)
    else:
        _Reducer(reducer)(array("q", arguments).tobytes())


def _reduce_with_numpy(dtype: np.dtype, operator: str, *arguments: int) -> None:
    nbytes, _, n_sources, _, *addresses = arguments
    if nbytes <= 0:
        return
    arrays = [view_bytes(address, nbytes).view(dtype) for address in addresses]
    with np.errstate(all="ignore"):
        for start in range(0, arrays[0].size, _NUMPY_TILE):
            tiles = [each[start : start + _NUMPY_TILE] for each in arrays]
            result = combine_sources(tiles[:n_sources], operator)
            for target in tiles[n_sources:]:
                np.copyto(target, result, casting="unsafe")


def combine_sources(sources: list[np.ndarray], operator: str) -> Any:
    dtype = sources[0].dtype
    if operator == "avg" and dtype.kind in "iu":
        return _compute_floored_mean(sources)
    if operator in _PAIR_OPERATORS:
        return reduce(partial(_select_pairs, _PAIR_OPERATORS[operator]), sources)
    result = sources[0].astype(np.float32 if is_half(dtype) else dtype)
    for source in sources[1:]:
        _UFUNCS[operator](result, source, out=result)
    if operator == "avg":
        result /= len(sources)
    return result


def _select_pairs(is_better: np.ufunc, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    wins_tie = (second["value"] == first["value"]) & (second["index"] < first["index"])
    return np.where(is_better(second["value"], first["value"]) | wins_tie, second, first)


def _compute_floored_mean(sources: list[np.ndarray]) -> Any:
    """Return the exact floored mean of `sources`, even if their sum overflows the dtype."""
    wide = np.dtype(sources[0].dtype.kind + "8").type
    count = wide(len(sources))
    parts = [np.divmod(source.astype(wide), count) for source in sources]
    quotients, remainders = zip(*parts, strict=True)
    return sum(quotients) + sum(remainders) // count
