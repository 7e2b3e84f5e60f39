"""The slow path of a window's accesses: any buffer specification, datatype and operator."""

import operator
from array import array
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.window import (
    HAS_COMPARE,
    HAS_ORIGIN,
    HAS_RESULT,
    IS_ATOMIC,
    IS_SINGLE,
    KEEPS,
    REPLACES,
    AccessBinder,
)
from shmem.jit.reductions import get_reducer, reduce_locally
from shmem.memory.foreign import is_foreign
from shmem.mpi4py.buffers import parse_buffer
from shmem.mpi4py.datatype import Datatype, datatypes_by_code, get_datatype
from shmem.mpi4py.errors import (
    ERR_COUNT,
    ERR_DISP,
    ERR_OP,
    ERR_RMA_RANGE,
    ERR_TRUNCATE,
    ERR_TYPE,
    MPIException,
)
from shmem.mpi4py.memory import BYTE_DTYPE
from shmem.mpi4py.op import NO_OP, REPLACE, Op
from shmem.mpi4py.packing import Buffer
from shmem.rma.window import Window
from shmem.scheduling.foreign_operands import load_foreign_types

_ROLES = {HAS_ORIGIN: "origin", HAS_RESULT: "result", HAS_COMPARE: "compare"}


def _parse_target(target: Any, default: Buffer) -> tuple[int, int, Datatype]:
    """Return the displacement, count and datatype."""
    items = target if isinstance(target, list | tuple) else [0 if target is None else target]
    if len(items) > 3:
        raise ValueError(f"target: expecting 3 items at most, got {len(items)}")
    defaults: list[Any] = [0, default.count, default.datatype]
    displacement, count, datatype = list(items) + defaults[len(items) :]
    if not hasattr(displacement, "__index__"):
        raise ValueError(f"target: expecting an integer, a list or a tuple, got {target!r}")
    if operator.index(displacement) < 0:
        raise MPIException(ERR_DISP, f"the target's displacement is negative: {displacement}")
    if operator.index(count) < 0:
        raise MPIException(ERR_COUNT, f"the target's count is negative: {count}")
    return operator.index(displacement), operator.index(count), get_datatype(datatype)


class _Target:
    """Items in the memory of `rank`. `items` is on a copy if this process cannot address them."""

    def __init__(
        self,
        window: Window,
        call: str,
        rank: int,
        displacement: int,
        count: int,
        datatype: Datatype,
    ) -> None:
        self._window, self._call, self._rank = window, call, rank
        member, start, stop = window.members[rank], 0, 0
        offset = displacement * member.unit
        if count and datatype.size:
            last = (count - 1) * datatype.extent
            start = offset + datatype.true_lb + min(last, 0)
            stop = offset + datatype.true_ub + max(last, 0)
        if start < 0 or stop > member.nbytes:
            detail = (
                f"the target covers bytes {start} to {stop}, but rank {rank} has {member.nbytes}"
            )
            raise MPIException(ERR_RMA_RANGE, detail)
        memory = window.get_memory(rank)
        self._start, self._is_copy = start, memory is None
        span = np.zeros(stop - start, BYTE_DTYPE) if memory is None else memory[start:stop]
        self.items = Buffer(span, offset - start if stop else 0, count, datatype)

    def read(self) -> np.ndarray:
        """Return the packed bytes, which may be a view of the window."""
        if self._is_copy:
            self._window.transfer(self._call, self._rank, self._start, self.items.memory, False)
        return self.items.pack().view(BYTE_DTYPE)

    def write(self, packed: np.ndarray) -> None:
        """Write `packed` to the first items, and no byte between them: others may be writing it."""
        items = self.items
        if not self._is_copy:
            return items.unpack(packed)
        if items.array is not None:
            return self._window.transfer(self._call, self._rank, self._start, packed, True)
        items.memory.fill(0)
        items.unpack(np.ones_like(packed))
        bounds = np.flatnonzero(np.diff(items.memory, prepend=0, append=0))
        items.unpack(packed)
        ranges = zip(bounds[::2].tolist(), (bounds[1::2] - bounds[::2]).tolist(), strict=True)
        self._window.transfer(self._call, self._rank, self._start, items.memory, True, ranges)


def _reduce(op: Op, base: Datatype, operand: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return the reduction of two packed forms of the predefined `base`, perhaps in `current`."""
    if base._state.dense_dtype is not None and not np.may_share_memory(operand, current):
        dtype, result = op._get_dtype(base), current[: len(operand)]
        reduce_locally(op._state.operator, result.view(dtype), operand.view(dtype))
        return result
    count = len(operand) // base.size
    source, target = (
        Buffer(np.empty(count * base.extent, BYTE_DTYPE), 0, count, base) for _ in "st"
    )
    source.unpack(operand)
    target.unpack(current[: len(operand)])
    op.Reduce_local([source.memory, count, base], [target.memory, count, base])
    return target.pack().view(BYTE_DTYPE)


def _check_buffers(mode: int, op: Op, buffers: dict[str, Buffer], target: Buffer) -> None:
    for role, buffer in buffers.items():
        if mode & IS_SINGLE and buffer.count != 1:
            raise ValueError(f"{role}: expecting a single element, got {buffer.count}")
        if mode & IS_SINGLE and buffer.datatype != target.datatype:
            raise ValueError(f"mismatch in origin and {role} MPI datatypes")
        source, sink = (target, buffer) if role == "result" else (buffer, target)
        if source.nbytes > sink.nbytes:
            detail = f"the {role} has {buffer.nbytes} bytes, but the target has {target.nbytes}"
            raise MPIException(ERR_TRUNCATE, detail)
    if op != REPLACE and op != NO_OP:
        if not op.is_predefined:
            raise MPIException(ERR_OP, "a one-sided call takes only predefined operators")
        base, origin_base = target.datatype.base, buffers["origin"].datatype.base
        if base is None or origin_base is None or base.dtype != origin_base.dtype:
            raise MPIException(
                ERR_TYPE, "origin and target must consist of one predefined datatype"
            )
        op._get_dtype(base)


def run_access(
    window: Window,
    call: str,
    key: bytes | None,
    mode: int,
    rank: int,
    target: Any,
    op: Op,
    *specs: Any,
) -> None:
    """Run the call of `access_window` with these arguments, which returned `key`."""
    Op._check_type("op", op)._get_state()
    ignores_origin = mode & HAS_RESULT and op == NO_OP
    buffers = {
        role: parse_buffer(spec, writable=bit == HAS_RESULT)
        for (bit, role), spec in zip(_ROLES.items(), specs, strict=False)
        if mode & bit and not (bit == HAS_ORIGIN and ignores_origin and spec is None)
    }
    remote = _Target(window, call, rank, *_parse_target(target, next(iter(buffers.values()))))
    checked = buffers
    if ignores_origin and not mode & IS_SINGLE:
        checked = {"result": buffers["result"]}
    _check_buffers(mode, op, checked, remote.items)
    packed = {role: checked[role].pack().view(BYTE_DTYPE) for role in checked.keys() - {"result"}}
    if mode & HAS_RESULT:  # which may overwrite the other buffers
        packed = {role: data.copy() for role, data in packed.items()}

    with window.exclude_accumulates(call, rank) if mode & IS_ATOMIC else nullcontext():
        is_write_only = op == REPLACE and not mode & HAS_RESULT
        current = np.empty(0, BYTE_DTYPE) if is_write_only else remote.read()
        if mode & HAS_RESULT:
            buffers["result"].unpack(current)
        if op != REPLACE and op != NO_OP:
            remote.write(_reduce(op, remote.items.datatype.base, packed["origin"], current))
        elif op == REPLACE and (
            "compare" not in packed or np.array_equal(packed["compare"], current)
        ):
            remote.write(packed["origin"])

    if key:
        _cache_access(key, op, buffers, remote.items)
    elif any(is_foreign(spec[0] if isinstance(spec, list | tuple) else spec) for spec in specs):
        window.state.foreign_types = load_foreign_types(window.job)


@cache
def _get_permanent_words() -> frozenset[int]:
    """Return the words of a key that never change their meaning: 0, and the ids of constants."""
    constants = *Op._constants.values(), *Datatype._constants.values(), *datatypes_by_code
    dtypes = map(np.dtype, "?bBhHiIlLqQefdgFDG")
    return frozenset([0, *map(id, (*constants, *dtypes))])


def _cache_access(key: bytes, op: Op, buffers: dict[str, Buffer], target: Buffer) -> None:
    datatypes = [buffers.get(role, target).datatype for role in _ROLES.values()] + [target.datatype]
    handles = [getattr(each, "_canonical", None) for each in datatypes]
    layouts = [each._state.layout.strided_layout for each in datatypes]
    if not all(layouts) or set(array("q", key)[1:]) - _get_permanent_words() - {*map(id, handles)}:
        return
    reducer: Any = KEEPS if op == NO_OP else REPLACES
    if op._state.operator:
        base = target.datatype.base
        if base._state.dense_dtype is None:  # a pair, which is reduced with its padding
            return
        reducer = get_reducer(op._get_dtype(base), op._state.operator)
    if isinstance(reducer, int):
        binder = AccessBinder(reducer, *map(id, layouts))
        dispatch.insert_entry(key, bytes(binder), None, (handles, layouts))
