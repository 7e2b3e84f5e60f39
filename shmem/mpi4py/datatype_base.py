"""The state of a datatype, its queries, and `Pack` and `Unpack`."""

import operator
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from shmem.mpi4py import constants, external32
from shmem.mpi4py.attributes import AttributeHolder, AttributeState
from shmem.mpi4py.errors import (
    ERR_ARG,
    ERR_COUNT,
    ERR_TRUNCATE,
    ERR_TYPE,
    ERR_UNSUPPORTED_DATAREP,
    MPIException,
)
from shmem.mpi4py.layout import Layout
from shmem.mpi4py.memory import BYTE_DTYPE, export_bytes
from shmem.mpi4py.packing import Buffer, locate_items

_PREDEFINED_COMBINERS = ("NAMED", "F90_INTEGER", "F90_REAL", "F90_COMPLEX")
_MAX_CANONICAL_COUNT, _MAX_CANONICAL_BYTES = 1024, 4096
_canonical_datatypes: dict[object, Any] = {}


class DatatypeState(AttributeState):
    """`combiner` names the constructor, which got `arguments` and the datatypes `parents`."""

    def __init__(
        self, layout: Layout, combiner: str, arguments: dict[str, Any], parents: list[Any]
    ) -> None:
        super().__init__()
        self.layout, self.combiner, self.arguments = layout, combiner, arguments
        self.parents = parents
        self.is_committed = False
        self.strided_layout: bytes | None = None  # for compiled code, once committed
        # Whether any number of items is its own packed form.
        self.is_dense = layout.is_contiguous and (layout.true_lb, layout.extent) == (0, layout.size)
        self.element_names: frozenset[str] = frozenset()
        self.base: Any = parents[0].base if parents else None  # a predefined Datatype
        for parent in parents:
            self.element_names |= parent.element_names
            if parent.base is not self.base and parent.base != self.base:
                self.base = None
        self.packed_dtype: np.dtype = BYTE_DTYPE if self.base is None else parents[0].packed_dtype
        # Only a predefined datatype or its duplicate has these.
        self.dtype: np.dtype | None = None
        self.dense_dtype: np.dtype | None = None  # `dtype`, unless that has padding
        self.typechar = "V"
        self.typestr = f"V{layout.extent}"
        self.code: str | None = None


def parse_count(name: str, value: int) -> int:
    if operator.index(value) < 0:
        raise MPIException(ERR_COUNT, f"{name} must not be negative, but is {value}")
    return operator.index(value)


def _check_datarep(datarep: str) -> None:
    if datarep != "external32":
        raise MPIException(ERR_UNSUPPORTED_DATAREP, f'datarep must be "external32": {datarep!r}')


def _select_bytes(obj: Any, position: int, nbytes: int, writable: bool) -> np.ndarray:
    data = export_bytes(obj, writable)
    if operator.index(position) < 0:
        raise MPIException(ERR_ARG, f"position must not be negative, but is {position}")
    if position + nbytes > len(data):
        detail = f"{nbytes} bytes at position {position} exceed the buffer of {len(data)} bytes"
        raise MPIException(ERR_TRUNCATE, detail)
    return data[position : position + nbytes]


class DatatypeBase(AttributeHolder, error_class=ERR_TYPE):
    # One handle, with only a `strided_layout`, stands in the call table for all datatypes with that
    # layout and element type, since programs often create their datatypes anew for each call.
    __slots__ = ("_canonical",)
    _canonical: Any

    def _get_layout(self) -> Layout:
        layout: Layout = self._get_state().layout
        return layout

    def Get_size(self) -> int:
        return self._get_layout().size

    def Get_extent(self) -> tuple[int, int]:
        return self.lb, self.extent

    def Get_true_extent(self) -> tuple[int, int]:
        return self.true_lb, self.true_extent

    size = property(lambda self: (self._state or self._get_state()).layout.size)
    extent = property(lambda self: (self._state or self._get_state()).layout.extent)
    lb = property(lambda self: self._get_layout().lb)
    ub = property(lambda self: self._get_layout().ub)
    true_lb = property(lambda self: self._get_layout().true_lb)
    true_ub = property(lambda self: self._get_layout().true_ub)
    true_extent = property(lambda self: self.true_ub - self.true_lb)
    dtype = property(lambda self: self._get_state().dtype)
    base = property(lambda self: self._get_state().base)
    typechar = property(lambda self: self._state.typechar if self else "")
    typestr = property(lambda self: self._state.typestr if self else "")
    combiner = property(lambda self: getattr(constants, f"COMBINER_{self._get_state().combiner}"))
    is_named = property(lambda self: self._get_state().combiner == "NAMED")
    is_predefined = property(lambda self: not self or self._state.combiner in _PREDEFINED_COMBINERS)

    def tocode(self) -> str:
        if not (self and self._state.code):
            raise ValueError(f"{self!r} has no character code or type string")
        return str(self._state.code)

    def _count_elements(self, nbytes: int) -> int:
        """Return the number of elements in a message of `nbytes`, or UNDEFINED."""
        layout = self._get_layout()
        if len(itemsizes := {piece.dtype.itemsize for piece in layout.pieces}) < 2:
            count, remainder = divmod(nbytes, max(itemsizes, default=nbytes + 1))
            return constants.UNDEFINED if remainder else count
        count, remainder = divmod(nbytes, layout.size)
        offsets = layout.element_offsets
        if remainder not in offsets:
            return constants.UNDEFINED
        return count * len(offsets) + int(offsets.searchsorted(remainder))

    def _count_bytes(self, n_elements: int) -> int:
        layout = self._get_layout()
        if len(itemsizes := {piece.dtype.itemsize for piece in layout.pieces}) < 2:
            return n_elements * max(itemsizes, default=0)
        count, remainder = divmod(n_elements, len(layout.element_offsets))
        return count * layout.size + int(layout.element_offsets[remainder])

    def Commit(self) -> Self:
        state = self._get_state()
        if not state.is_committed:
            state.is_committed, state.strided_layout = True, state.layout.strided_layout
            if state.strided_layout and len(state.strided_layout) <= _MAX_CANONICAL_BYTES:
                if len(_canonical_datatypes) >= _MAX_CANONICAL_COUNT:
                    _canonical_datatypes.clear()
                key = state.strided_layout, state.base, state.dtype is None, type(self)
                handle = self._from_state(SimpleNamespace(strided_layout=state.strided_layout))
                self._canonical = _canonical_datatypes.setdefault(key, handle)
        return self

    def _release(self) -> None:
        if hasattr(self, "_canonical"):
            del self._canonical
        super()._release()

    def Free(self) -> None:
        if self._get_state().combiner == "NAMED":
            raise MPIException(ERR_TYPE, f"{self.name} is predefined, and cannot be freed")
        self._delete_attributes()
        self._release()

    def decode(self) -> tuple[Self, str, dict[str, Any]]:
        """Return the datatype, the constructor and the arguments that made this datatype."""
        state = self._get_state()
        parents = [self._from_state(parent) for parent in state.parents]
        if state.combiner == "NAMED":
            return self, "NAMED", {}
        arguments = {
            name: value.copy() if isinstance(value, list) else value
            for name, value in state.arguments.items()
        }
        if state.combiner == "STRUCT":
            arguments["datatypes"] = parents
        return (
            parents[0] if len(parents) == 1 else self._from_state(None),
            state.combiner,
            arguments,
        )

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Self]]:
        """Return the integers, addresses, large counts and datatypes that made this datatype."""
        state = self._get_state()
        if state.combiner == "NAMED":
            raise MPIException(ERR_TYPE, f"{self.name} is predefined, and has no contents")
        has_addresses = state.combiner in ("STRUCT", "RESIZED") or state.combiner.startswith("H")
        address_names = ("stride", "displacements", "lb", "extent") if has_addresses else ()
        integers: list[int] = []
        addresses: list[int] = []
        for name, value in state.arguments.items():
            values = value if isinstance(value, list) else [value]
            (addresses if name in address_names else integers).extend(values)
        if arrays := [value for value in state.arguments.values() if isinstance(value, list)]:
            integers.insert(2 if state.combiner == "DARRAY" else 0, len(arrays[0]))
        return integers, addresses, [], [self._from_state(parent) for parent in state.parents]

    def Get_envelope(self) -> tuple[int, ...]:
        contents: tuple[list[Any], ...] = ([],) * 4 if self.is_named else self.Get_contents()
        return *map(len, contents), self.combiner

    contents = property(Get_contents)
    envelope = property(Get_envelope)

    def _fill_buffer(self, obj: Any, writable: bool) -> Buffer:
        """Return as many items as fit `obj`."""
        memory = export_bytes(obj, writable)
        return locate_items(memory, 0, len(memory) // self.extent, self)

    def Pack_size(self, count: int, comm: Any) -> int:
        return parse_count("count", count) * self.Get_size()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        items = self._fill_buffer(inbuf, writable=False)
        items.pack(_select_bytes(outbuf, position, items.nbytes, True))
        return position + items.nbytes

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        items = self._fill_buffer(outbuf, writable=True)
        items.unpack(_select_bytes(inbuf, position, items.nbytes, False))
        return position + items.nbytes

    def Pack_external_size(self, datarep: str, count: int) -> int:
        _check_datarep(datarep)
        return external32.compute_size(self._get_state(), parse_count("count", count))

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        items = self._fill_buffer(inbuf, writable=False)
        nbytes, packed = (
            self.Pack_external_size(datarep, items.count),
            items.pack().view(BYTE_DTYPE),
        )
        target = _select_bytes(outbuf, position, nbytes, True)
        target[:] = external32.convert_message(self._state, items.count, packed, is_export=True)
        return position + nbytes

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        items = self._fill_buffer(outbuf, writable=True)
        nbytes = self.Pack_external_size(datarep, items.count)
        source = _select_bytes(inbuf, position, nbytes, False)
        items.unpack(external32.convert_message(self._state, items.count, source, is_export=False))
        return position + nbytes
