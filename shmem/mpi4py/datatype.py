"""`Datatype` and its constructors."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np

from shmem.mpi4py import constants
from shmem.mpi4py.constants import DISTRIBUTE_DFLT_DARG, ORDER_C, ORDER_FORTRAN, UNDEFINED
from shmem.mpi4py.datatype_base import DatatypeBase, DatatypeState, parse_count
from shmem.mpi4py.errors import ERR_ARG, ERR_COUNT, MPIException
from shmem.mpi4py.handles import parse_integers
from shmem.mpi4py.layout import Layout, concatenate

__all__ = ["Datatype"]

# The module `predefined` fills these.
datatypes_by_code: dict[str, Datatype] = {}
datatypes_by_name: dict[str, Datatype] = {}

_TYPECLASS_NAMES = {
    constants.TYPECLASS_LOGICAL: "LOGICAL",
    constants.TYPECLASS_INTEGER: "INTEGER",
    constants.TYPECLASS_REAL: "REAL",
    constants.TYPECLASS_COMPLEX: "COMPLEX",
}
_SCALAR_FIELDS = ("dtype", "dense_dtype", "typechar", "typestr", "code")
# The decimal precision and exponent range of each size of Fortran's REAL, and INTEGER's range.
_REAL_KINDS = {4: (6, 37), 8: (15, 307), 16: (18, 4931)}
_INTEGER_KINDS = {1: (2,), 2: (4,), 4: (9,), 8: (18,)}


def _parse_lengths(blocklengths: Sequence[int]) -> list[int]:
    lengths = parse_integers(blocklengths)
    if min(lengths, default=0) < 0:
        raise MPIException(ERR_COUNT, f"blocklengths must not be negative: {min(lengths)}")
    return lengths


def _order_axes(order: int, ndim: int) -> range:
    """Return the axes from the innermost to the outermost."""
    if order not in (ORDER_C, ORDER_FORTRAN):
        raise MPIException(ERR_ARG, f"order must be ORDER_C or ORDER_FORTRAN, not {order}")
    return range(ndim)[:: -1 if order == ORDER_C else 1]


# Programs often create and free the same halo datatypes in each time step.
@lru_cache(256)
def _make_vector_layout(layout: Layout, count: int, length: int, stride_bytes: int) -> Layout:
    return layout.repeat(length).repeat(count, stride_bytes)


@lru_cache(256)
def _make_subarray_layout(layout: Layout, order: int, *axes: tuple[int, int, int]) -> Layout:
    """Each of `axes` is a size, a subsize and a start."""
    for axis in _order_axes(order, len(axes)):
        size, length, start = axes[axis]
        if not 0 <= start <= start + length <= size:
            detail = f"subsize {length} at start {start} does not fit size {size} of axis {axis}"
            raise MPIException(ERR_ARG, f"Create_subarray: {detail}")
        stride = layout.extent
        layout = layout.repeat(length).shift(start * stride).resize(0, size * stride)
    return layout


def _choose_block_length(size: int, distribution: int, argument: int, n_ranks: int) -> int:
    if distribution == constants.DISTRIBUTE_NONE and n_ranks == 1:
        return size
    is_default = argument == DISTRIBUTE_DFLT_DARG
    if distribution == constants.DISTRIBUTE_CYCLIC and (is_default or argument > 0):
        return max(argument, 1)
    if distribution == constants.DISTRIBUTE_BLOCK and (is_default or argument * n_ranks >= size):
        return max(argument, -(-size // n_ranks))
    raise MPIException(
        ERR_ARG,
        f"Create_darray: distribution {distribution} with argument {argument} cannot distribute "
        f"{size} elements over {n_ranks} ranks",
    )


def _rebuild_datatype(parent: Datatype, combiner: str, arguments: dict[str, Any]) -> Datatype:
    datatype: Datatype = getattr(parent, f"Create_{combiner.lower()}")(**arguments)
    return datatype.Commit()


class Datatype(DatatypeBase):
    def __reduce__(self) -> str | tuple[Any, ...]:
        return super().__reduce__() if self._is_predefined() else (_rebuild_datatype, self.decode())

    def free(self) -> None:
        self._release() if self.is_predefined else self.Free()

    def _derive(self, combiner: str, layout: Layout, **arguments: Any) -> Self:
        return self._from_state(DatatypeState(layout.pad(), combiner, arguments, [self._state]))

    def _duplicate(self, combiner: str, **arguments: int) -> Self:
        duplicate = self._derive(combiner, self._get_layout(), **arguments)
        vars(duplicate._state).update({name: vars(self._state)[name] for name in _SCALAR_FIELDS})
        return duplicate.Commit() if self._state.is_committed else duplicate

    def Dup(self) -> Self:
        duplicate = self._duplicate("DUP")
        self._copy_attributes(duplicate._state)
        return duplicate

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        count = parse_count("count", count)
        return self._derive("CONTIGUOUS", self._get_layout().repeat(count), count=count)

    def _make_vector(self, combiner: str, unit: int, count: int, length: int, stride: int) -> Self:
        count, length = parse_count("count", count), parse_count("blocklength", length)
        stride = operator.index(stride)
        layout = _make_vector_layout(self._get_layout(), count, length, stride * unit)
        return self._derive(combiner, layout, count=count, blocklength=length, stride=stride)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._make_vector("VECTOR", self.extent, count, blocklength, stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._make_vector("HVECTOR", 1, count, blocklength, stride)

    def _make_indexed(self, combiner: str, unit: int, lengths: Any, offsets: Sequence[int]) -> Self:
        arguments: dict[str, Any]
        if combiner.endswith("BLOCK"):
            offsets = parse_integers(offsets)
            arguments = {"blocklength": parse_count("blocklength", lengths)}
            lengths = [arguments["blocklength"]] * len(offsets)
        else:
            lengths = _parse_lengths(lengths)
            offsets, arguments = parse_integers(offsets, len(lengths)), {"blocklengths": lengths}
        layout = self._get_layout().repeat_blocks(lengths, [offset * unit for offset in offsets])
        return self._derive(combiner, layout, **arguments, displacements=offsets)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._make_indexed("INDEXED", self.extent, blocklengths, displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._make_indexed("HINDEXED", 1, blocklengths, displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._make_indexed("INDEXED_BLOCK", self.extent, blocklength, displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._make_indexed("HINDEXED_BLOCK", 1, blocklength, displacements)

    @classmethod
    def Create_struct(
        cls,
        blocklengths: Sequence[int],
        displacements: Sequence[int],
        datatypes: Sequence[Datatype],
    ) -> Self:
        lengths = _parse_lengths(blocklengths)
        offsets = parse_integers(displacements, len(lengths))
        parents = [each._get_state() for each in parse_datatypes(datatypes, len(lengths))]
        fields = zip(parents, lengths, offsets, strict=True)
        layout = concatenate([each.layout.repeat(n).shift(offset) for each, n, offset in fields])
        arguments = {"blocklengths": lengths, "displacements": offsets}
        return cls._from_state(DatatypeState(layout.pad(), "STRUCT", arguments, parents))

    def Create_subarray(
        self,
        sizes: Sequence[int],
        subsizes: Sequence[int],
        starts: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        sizes = parse_integers(sizes)
        subsizes, starts = parse_integers(subsizes, len(sizes)), parse_integers(starts, len(sizes))
        axes = zip(sizes, subsizes, starts, strict=True)
        layout = _make_subarray_layout(self._get_layout(), order, *axes)
        arguments = {"sizes": sizes, "subsizes": subsizes, "starts": starts, "order": order}
        return self._derive("SUBARRAY", layout, **arguments)

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        gsizes = parse_integers(gsizes)
        distribs, dargs, psizes = (
            parse_integers(v, len(gsizes)) for v in (distribs, dargs, psizes)
        )
        if not 0 <= rank < size == math.prod(psizes) or min([*gsizes, *psizes], default=0) < 1:
            detail = f"rank {rank} of {size} is not in a grid of {psizes} over gsizes {gsizes}"
            raise MPIException(ERR_ARG, f"Create_darray: {detail}")
        layout, coordinates = self._get_layout(), np.unravel_index(rank, psizes)
        for axis in _order_axes(order, len(gsizes)):
            total, n_ranks, stride = gsizes[axis], psizes[axis], layout.extent
            length = _choose_block_length(total, distribs[axis], dargs[axis], n_ranks)
            starts = range(int(coordinates[axis]) * length, total, n_ranks * length)
            lengths = [min(length, total - start) for start in starts]
            layout = layout.repeat_blocks(lengths, [start * stride for start in starts])
            layout = layout.resize(0, total * stride)
        arrays = {"gsizes": gsizes, "distribs": distribs, "dargs": dargs, "psizes": psizes}
        return self._derive("DARRAY", layout, size=size, rank=rank, **arrays, order=order)

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = operator.index(lb), operator.index(extent)
        return self._derive("RESIZED", self._get_layout().resize(lb, extent), lb=lb, extent=extent)

    Resized = Create_resized

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        if not (datatype := datatypes_by_name.get(f"{_TYPECLASS_NAMES.get(typeclass)}{size}")):
            raise MPIException(ERR_ARG, f"no datatype of typeclass {typeclass} has {size} bytes")
        return cls._from_state(datatype._state)

    @classmethod
    def _select_kind(cls, name: str, kinds: dict[int, Any], parts: int, **required: int) -> Self:
        is_specified = set(required.values()) != {UNDEFINED}
        for size, limits in kinds.items():
            if is_specified and all(map(operator.le, required.values(), limits, strict=True)):
                named = cls._from_state(datatypes_by_name[f"{name}{size * parts}"]._state)
                datatype = named._duplicate(f"F90_{name}", **required)
                datatype._state.parents = []
                return datatype
        raise MPIException(ERR_ARG, f"no Fortran {name} has the precision and range {required}")

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._select_kind("INTEGER", _INTEGER_KINDS, 1, r=r)

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._select_kind("REAL", _REAL_KINDS, 1, p=p, r=r)

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._select_kind("COMPLEX", _REAL_KINDS, 2, p=p, r=r)

    @classmethod
    def Get_value_index(cls, value: Datatype, index: Datatype) -> Self:
        """Return the predefined pair of `value` and `index`, or the null datatype."""
        names = {id(each._state): name for name, each in datatypes_by_name.items()}
        value_name, index_name = (names.get(id(each._get_state())) for each in (value, index))
        pair = datatypes_by_name.get(f"{value_name}_INT") if index_name == "INT" else None
        return cls._from_state(pair._state if pair else None)

    @classmethod
    def fromcode(cls, code: str) -> Datatype:
        if code not in datatypes_by_code:
            raise ValueError(f"cannot map code {code!r} to MPI datatype")
        return datatypes_by_code[code]


def get_datatype(value: Any) -> Datatype:
    """Return the datatype that `value`, a Datatype or a type code, stands for."""
    if isinstance(value, Datatype):
        return value
    if value not in datatypes_by_code:
        raise KeyError(f"cannot map {value!r} to MPI datatype")
    return datatypes_by_code[value]


def parse_datatypes(values: Any, count: int) -> list[Datatype]:
    if isinstance(values, Datatype):
        return [values] * count
    if len(values) != count:
        raise ValueError(f"expecting {count} items, got {len(values)}")
    return [Datatype._check_type("each of the datatypes", value) for value in values]
