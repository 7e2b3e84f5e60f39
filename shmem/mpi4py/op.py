"""Reduction operators."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from shmem.abi.state import process
from shmem.jit.reductions import check_reduction, reduce_locally
from shmem.mpi4py.buffers import parse_buffer
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.errors import ERR_OP, MPIException
from shmem.mpi4py.handles import Handle
from shmem.mpi4py.memory import buffer
from shmem.mpi4py.packing import Buffer

__all__ = [
    "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR", "MAX", "MAXLOC", "MIN", "MINLOC", "NO_OP",
    "OP_NULL", "PROD", "REPLACE", "SUM", "Op",
]  # fmt: skip

USER_OPERATOR = object()

type UserFunction = Callable[[Any, Any, Datatype | None], Any]


class OpState(NamedTuple):
    combine: Callable[[Any, Any], Any]  # two Python objects
    operator: str | None  # the runtime's name; None if only one-sided calls take it
    is_commutative: bool = True
    function: UserFunction | None = None


class Op(Handle, error_class=ERR_OP):
    """A reduction operator. Calling it combines two Python objects."""

    # One object stands in the call table for all user-defined operators that are not freed.
    __slots__ = ("__dict__", "__weakref__", "_canonical")
    _canonical: object

    @classmethod
    def Create(cls, function: UserFunction, commute: bool = False) -> Self:
        """Return the operator `function(inbuf, inoutbuf, datatype)`, which updates `inoutbuf`."""
        if not callable(function):
            raise TypeError(f"Op.Create: function must be callable, not {function!r}")
        state = OpState(lambda x, y: function(x, y, None), "user", bool(commute), function)
        op = cls._from_state(state)
        op._canonical = USER_OPERATOR
        return op

    def __call__(self, x: Any, y: Any) -> Any:
        if self._state is None:
            raise ValueError("cannot call an MPI.Op that is a null handle, or was freed")
        return self._state.combine(x, y)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self._is_predefined():
            return super().__reduce__()
        return type(self).Create, (self._state.function, self._state.is_commutative)

    def Free(self) -> None:
        if not self._get_state().function:
            raise MPIException(ERR_OP, f"{self!r} is predefined, and cannot be freed")
        self._canonical = OP_NULL
        self._release()

    def Is_commutative(self) -> bool:
        return bool(self._get_state().is_commutative)

    is_commutative = property(Is_commutative)
    is_predefined = property(Handle._is_predefined)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        """Replace `inoutbuf` by the reduction of `inbuf` and `inoutbuf`, in that order."""
        target, source = parse_buffer(inoutbuf, True), parse_buffer(inbuf, False)
        check_same_items(source, target, source.count)
        if function := self._get_state().function:
            if target.nbytes:
                function(buffer(source.get_span()), buffer(target.get_span()), target.datatype)
            return
        dtype = self._get_dtype(target.datatype)
        if dtype.names:  # pairs are reduced with their padding
            packed = target.get_elements()
            return reduce_locally(self._state.operator, packed, source.get_elements())
        packed = target.pack()
        reduce_locally(self._state.operator, packed.view(dtype), source.pack().view(dtype))
        target.unpack(packed)

    def _get_dtype(self, datatype: Datatype) -> np.dtype:
        """Return the dtype in which this predefined operator reduces the items of `datatype`."""
        name, base = self._state.operator, datatype._get_state().base
        if name and base is not None:
            dtype: np.dtype = np.dtype(np.int8) if base.dtype == "S1" else base.dtype
            if dtype.names is None or datatype.dtype is not None:
                try:
                    check_reduction(dtype, name)
                except TypeError:
                    pass
                else:
                    return dtype
        subject = datatype.name or "this derived datatype"
        raise MPIException(
            ERR_OP,
            f"MPI.{self._constants[id(self._state)]._constant_name} is not defined for {subject}",
        )


def check_same_items(source: Buffer, target: Buffer, block_count: int) -> None:
    """Raise unless `target` has the datatype of `source`, and `block_count` items."""
    if source.datatype != target.datatype:
        raise ValueError("mismatch in send and receive MPI datatypes")
    if target.count != block_count:
        raise ValueError(f"mismatch in send count {block_count} and receive count {target.count}")


def _select_location(is_better: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def select(first: Any, second: Any) -> tuple[Any, Any]:
        (value, index), (other, other_index) = first, second
        keeps_first = is_better(value, other) or not (
            is_better(other, value) or other_index < index
        )
        return (value, index) if keeps_first else (other, other_index)

    return select


process.op_type = id(Op)
OP_NULL = Op._define("OP_NULL", None)
MAX = Op._define("MAX", OpState(max, "max"))
MIN = Op._define("MIN", OpState(min, "min"))
SUM = Op._define("SUM", OpState(operator.add, "sum"))
PROD = Op._define("PROD", OpState(operator.mul, "prod"))
LAND = Op._define("LAND", OpState(lambda x, y: bool(x) & bool(y), "land"))
LOR = Op._define("LOR", OpState(lambda x, y: bool(x) | bool(y), "lor"))
LXOR = Op._define("LXOR", OpState(lambda x, y: bool(x) ^ bool(y), "lxor"))
BAND = Op._define("BAND", OpState(operator.and_, "and"))
BOR = Op._define("BOR", OpState(operator.or_, "or"))
BXOR = Op._define("BXOR", OpState(operator.xor, "xor"))
MAXLOC = Op._define("MAXLOC", OpState(_select_location(operator.gt), "maxloc"))
MINLOC = Op._define("MINLOC", OpState(_select_location(operator.lt), "minloc"))
REPLACE = Op._define("REPLACE", OpState(lambda x, y: y, None, is_commutative=False))
NO_OP = Op._define("NO_OP", OpState(lambda x, y: x, None, is_commutative=False))
