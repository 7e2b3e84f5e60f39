"""The arrays that Numba has copied into compiled code, which misses later changes to them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_MAX_COPIED_BYTES = 10**6  # Numba compiles in the address of a larger or strided array


def view_copied_bytes(value: np.ndarray | np.void) -> np.ndarray | None:
    """Return the bytes of `value`, or None unless Numba would copy it."""
    if value.dtype.hasobject or not (value.flags.forc and 0 < value.nbytes <= _MAX_COPIED_BYTES):
        return None
    if isinstance(value, np.void):
        return np.frombuffer(value.data, np.uint8)
    return np.asarray(value).ravel("K").view(np.uint8)


def record_copies(context_class: Any) -> None:
    """Make each code library of Numba list the arrays that it copies, with their contents."""
    make_constant_array = context_class.make_constant_array

    def make_and_record(context: Any, builder: Any, numba_type: Any, array: np.ndarray) -> Any:
        if context._codelib_stack and (view := view_copied_bytes(array)) is not None:
            copies = vars(context.active_code_library).setdefault("_shmem_copies", [])
            copies.append((array, view, hash(view.tobytes())))
        return make_constant_array(context, builder, numba_type, array)

    context_class.make_constant_array = make_and_record


def iterate_changed_arrays(library: Any) -> Iterator[np.ndarray]:
    """Yield the arrays that differ from their copies in `library`, or in those that it links."""
    libraries = [library]
    for each in libraries:  # which grows
        for array, view, checksum in vars(each).get("_shmem_copies", ()):
            if hash(view.tobytes()) != checksum:
                yield array
        libraries += set(each._linking_libraries).difference(libraries)
