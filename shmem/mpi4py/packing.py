"""`Buffer`: some items of a datatype in memory, and their packed form."""

from functools import lru_cache
from typing import Any

import numpy as np

from shmem.memory.addresses import get_address
from shmem.mpi4py.errors import ERR_BUFFER, ERR_TYPE, MPIException
from shmem.mpi4py.layout import Layout
from shmem.mpi4py.memory import ADDRESS_SPACE, BYTE_DTYPE, find_enclosing_memory

NO_MEMORY = np.empty(0, BYTE_DTYPE)  # the memory of BOTTOM


class BufferBoundsError(MPIException, ValueError):
    """An access outside the buffer, which mpi4py does not detect."""


_repeat_layout = lru_cache(256)(Layout.repeat)


class Buffer:
    """`count` items of the Datatype `datatype`, from byte `offset` of the byte array `memory`.

    `array` is their flat view if they are contiguous, else None. It and the packed form have the
    dtype of the datatype's elements, or uint8 if those differ.
    """

    __slots__ = ("_dtype", "_layout", "array", "count", "datatype", "memory", "nbytes", "offset")

    def __init__(self, memory: np.ndarray, offset: int, count: int, datatype: Any) -> None:
        state = datatype._state
        if state is None or not state.is_committed:
            reason = "is not committed: call its Commit()" if state else "is null, or was freed"
            raise MPIException(ERR_TYPE, f"the datatype {reason}")
        self.memory, self.offset, self.count, self.datatype = memory, offset, count, datatype
        self._dtype, self._layout = state.packed_dtype, state.layout
        self.nbytes = count * state.layout.size
        if state.is_dense:
            start, stop, is_contiguous = offset, offset + self.nbytes, True
        else:
            self._layout = layout = _repeat_layout(state.layout, count)
            start, stop = offset + layout.true_lb, offset + layout.true_ub
            is_contiguous = layout.is_contiguous
        if self.nbytes and (start < 0 or stop > len(memory)):
            raise BufferBoundsError(
                ERR_BUFFER,
                f"{count} items of the datatype cover bytes {start} to {stop}, but the buffer has "
                f"{len(memory)} bytes",
            )
        self.array = memory[start:stop].view(self._dtype) if is_contiguous else None

    def get_target(self) -> np.ndarray:
        """Return the array that receives the packed form, for `unpack`."""
        if self.array is not None:
            return self.array
        return np.empty(self.nbytes // self._dtype.itemsize, self._dtype)

    def pack(self, packed: np.ndarray | None = None) -> np.ndarray:
        """Return the packed form in the contiguous `packed`; by default in `get_target()`."""
        if packed is None:
            packed = self.get_target()
        if self.array is None:
            self._layout.pack(packed, self.memory, self.offset)
        elif packed is not self.array:
            packed.view(BYTE_DTYPE)[:] = self.array.view(BYTE_DTYPE)
        return packed

    def unpack(self, packed: np.ndarray, nbytes: int | None = None) -> None:
        """Write the first `nbytes` of the contiguous `packed` to the items."""
        if packed is self.array:
            return
        nbytes = packed.nbytes if nbytes is None else nbytes
        if self.array is not None or nbytes < self.nbytes:
            received, packed = packed.view(BYTE_DTYPE)[:nbytes], self.pack()
            packed.view(BYTE_DTYPE)[:nbytes] = received
        if self.array is None:
            self._layout.unpack(packed, self.memory, self.offset)

    def get_strided_view(self) -> np.ndarray | None:
        """Return an array whose elements in logical order are the packed form, if there is one."""
        if self.array is not None:
            return self.array
        (selector, _), *others = self._layout.selectors
        if others or self._layout.pieces[0].index is not None:
            return None
        return selector.view(self.memory, self.offset)

    def get_span(self) -> np.ndarray:
        """Return the bytes from the first item's origin to the last item's end, as far as exist."""
        return self.memory[self.offset :][: self.count * self.datatype.extent]

    def get_elements(self) -> np.ndarray:
        """Return the items of a predefined datatype as an array of its dtype, with any padding."""
        return self.get_span().view(self.datatype.dtype)


def locate_items(memory: np.ndarray, offset: int, count: int, datatype: Any) -> Buffer:
    """Return a `Buffer` that may reach beyond `memory`, which MPI treats as a pointer."""
    try:
        return Buffer(memory, offset, count, datatype)
    except BufferBoundsError as error:
        if memory is NO_MEMORY:
            return Buffer(ADDRESS_SPACE, offset - get_address(ADDRESS_SPACE), count, datatype)
        enclosing = find_enclosing_memory(memory)
        offset += get_address(memory) - get_address(enclosing)
        try:
            return Buffer(enclosing, offset, count, datatype)
        except BufferBoundsError:
            raise error from None
