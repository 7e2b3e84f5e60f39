"""Write protection of a capture's arrays, so that NumPy rejects writes that no replay repeats.

The flag belongs to each array object, so it is cleared on every reachable array that may share
memory with a recorded operand. A view made of a protected array inherits it.
"""

from array import array as word_array

import numpy as np
from numpy.lib.array_utils import byte_bounds

from shmem.abi.executor import OBJECT_HEADER, WRITEABLE, ArrayObject
from shmem.memory.aliasing import iterate_bases
from shmem.memory.heap import Allocation
from shmem.memory.intervals import NONE, RangeMap, get_ranges
from shmem.memory.reachability import find_arrays, get_caller_variables
from shmem.scheduling.operation import HostCall

_active_protections: list[WriteProtection] = []  # of all threads


def make_writeable(array: np.ndarray) -> None:
    """Set the flag directly: NumPy's setter rejects a read-only base and foreign memory."""
    ArrayObject.from_address(id(array) + OBJECT_HEADER).flags |= WRITEABLE


def is_write_protected(array: np.ndarray) -> bool:
    """Return whether `array` is read-only only because of a capture."""
    return any(protection.covers(array) for protection in tuple(_active_protections))


def _get_host_call_operands() -> list[object]:
    return [(call.function, call.arguments) for call in list(HostCall.instances)]


class WriteProtection:
    """The dictionaries are keyed by `id`, and keep their arrays alive."""

    def __init__(self, has_pending_work: bool) -> None:
        self._protected: dict[int, np.ndarray] = {}
        self._read_only: dict[int, np.ndarray] = {}  # by the user's choice
        self._writeable: dict[int, np.ndarray] = {}  # when first seen
        self._candidates: list[np.ndarray] = []  # bounds in `_starts` and `_stops`
        self._starts, self._stops = word_array("q"), word_array("q")
        self._operands = RangeMap()
        # A host call on a stream may legitimately write the user's own objects.
        calls = _get_host_call_operands() if has_pending_work else []
        self._exempt = {id(array): array for array in find_arrays(calls)}
        for array in find_arrays(get_caller_variables()):
            self.track(array)

    def covers(self, array: np.ndarray) -> bool:
        if id(array) in self._protected:
            return True
        # The result of `broadcast_to` is read-only whatever its base is.
        axes = zip(array.shape, array.strides, strict=True)
        if id(array) in self._read_only or any(size > 1 and not step for size, step in axes):
            return False
        return any(id(base) in self._protected for base in iterate_bases(array))

    def track(self, array: np.ndarray) -> None:
        """Protect `array` and its bases as soon as they overlap a recorded operand."""
        for base in iterate_bases(array):
            if not isinstance(base, np.ndarray) or isinstance(base, Allocation):
                continue
            key = id(base)
            if key in self._writeable or key in self._read_only or key in self._protected:
                continue
            if not base.flags.writeable:
                (self._protected if self.covers(base) else self._read_only)[key] = base
                continue
            self._writeable[key] = base
            if self._operands.get_max(get_ranges([base])) != NONE:
                self._protect(base)
            elif base.size:
                start, stop = byte_bounds(base)
                self._candidates.append(base)
                self._starts.append(start)
                self._stops.append(stop)

    def protect_operands(self, operands: list[np.ndarray]) -> None:
        # The variables may hold views that were made since the capture began.
        variables = [value for value in get_caller_variables() if type(value) is np.ndarray]
        for array in (*variables, *operands):
            self.track(array)
        ranges = get_ranges(operands)
        self._operands.assign(ranges, 0)
        for start, stop in ranges:
            overlaps = (np.asarray(self._starts) < stop) & (np.asarray(self._stops) > start)
            for index in np.flatnonzero(overlaps).tolist():
                self._stops[index] = 0  # it matches no later operand
                self._protect(self._candidates[index])

    def _protect(self, array: np.ndarray) -> None:
        if id(array) not in self._exempt and array.flags.writeable:
            if not self._protected:
                _active_protections.append(self)
            self._protected[id(array)] = array
            array.flags.writeable = False

    def release(self) -> None:
        """Make the arrays writeable again, including views that inherited the protection."""
        try:
            if self._protected:
                for array in find_arrays([get_caller_variables(), _get_host_call_operands()]):
                    if not array.flags.writeable:
                        self.track(array)
        finally:
            for array in self._protected.values():
                make_writeable(array)
            if self in _active_protections:
                _active_protections.remove(self)
