"""The check that no operation reads a part of a temporary before any can have written it."""

from collections.abc import Sequence

import numpy as np

from shmem.collectives.operations import CollectiveOperation
from shmem.compute.operations import Elementwise
from shmem.graph.passes.analysis import get_read_arrays
from shmem.memory.addresses import get_address
from shmem.memory.intervals import NONE, RangeMap, get_ranges
from shmem.scheduling.operation import Copy, Operation
from shmem.system.errors import CaptureError


class _WrittenElements:
    """A flag for each element of the temporaries, and of the packed copies of their views."""

    def __init__(self) -> None:
        self._indices = RangeMap()
        self._buffers: list[tuple[np.ndarray, np.ndarray]] = []

    def add_buffer(self, buffer: np.ndarray) -> None:
        if buffer.nbytes:
            self._indices.assign(get_ranges([buffer]), len(self._buffers))
            self._buffers.append((buffer, np.zeros(buffer.size, bool)))

    def get_flags(self, view: np.ndarray) -> np.ndarray | None:
        """Return the flags in the shape of `view`, or None if `view` is the user's memory."""
        if (index := self._indices.get_max(get_ranges([view]))) == NONE:
            return None
        buffer, flags = self._buffers[index]
        offset = (get_address(view) - get_address(buffer)) // buffer.itemsize
        strides = [stride // buffer.itemsize for stride in view.strides]
        return np.ndarray(view.shape, bool, flags, offset, strides)

    def propagate(self, copy: Copy) -> bool:
        """Copy the source's flags, if any, to the target, so that its consumer is checked."""
        if (source_flags := self.get_flags(copy.source)) is None:
            return False
        if copy.target.flags.owndata:  # a packed copy, since operands are views
            self.add_buffer(copy.target)
        if (flags := self.get_flags(copy.target)) is not None:
            flags[...] = source_flags
        return True


def check_temporaries(operations: Sequence[Operation], temporaries: Sequence[np.ndarray]) -> None:
    """Raise `CaptureError` if an operation reads uninitialized elements of `temporaries`.

    A kernel, a host call or a receive counts as writing all of each array that it may write.
    """
    written = _WrittenElements()
    for temporary in temporaries:
        written.add_buffer(temporary)
    for operation in operations:
        if isinstance(operation, Copy) and operation.is_staging and written.propagate(operation):
            continue
        reads_every_element = isinstance(operation, Copy | Elementwise | CollectiveOperation)
        for array in get_read_arrays(operation):
            if not reads_every_element and any(array is each for each in operation.writes):
                continue
            flags = written.get_flags(array)
            if flags is not None and not (flags.all() if reads_every_element else flags.any()):
                raise CaptureError(
                    f"{operation.describe()} reads a temporary (a view of shape {array.shape}, "
                    f"{array.dtype}) before any step has written it. A temporary is uninitialized "
                    "at the start of each replay: fill it first, for example with shmem.copy."
                )
        for array in operation.writes:
            if (flags := written.get_flags(array)) is not None:
                flags[...] = True
