"""The state of a capture in progress, and its temporaries."""

import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import iterate_bases
from shmem.memory.dtype_gaps import split_at_gaps
from shmem.memory.heap import Allocation
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.operation import HostCall, Operation
from shmem.scheduling.write_protection import WriteProtection
from shmem.system.errors import CaptureError


class _ThreadState(threading.local):
    recording: CaptureState | None = None


state = _ThreadState()


def forbid_capture(call: str) -> None:
    if state.recording is not None:
        raise CaptureError(
            f"{call} cannot be captured: a capture runs nothing, so it cannot synchronize, "
            "allocate or fetch a value. Make the call before or after the `with` block."
        )


def find_allocations(job: Job, arrays: Iterable[np.ndarray]) -> list[Allocation]:
    """Return the symmetric allocations that hold any of `arrays`."""
    get_allocation = job.heap.get_allocation
    allocations = (get_allocation(array, get_address(array), "an operand") for array in arrays)
    return [allocation for allocation in allocations if allocation is not None]


def find_used_allocations(job: Job, operations: Sequence[Operation]) -> list[Allocation]:
    return find_allocations(
        job, (array for step in operations for array in (*step.reads, *step.writes))
    )


class Temporary:
    """A buffer that lives only inside its graph, which may optimize it away.

    It can be sliced and reshaped, and passed wherever its graph's calls take an array.
    """

    def __init__(self, recording: CaptureState, array: np.ndarray) -> None:
        self._recording = recording
        self._array = array
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype = array.dtype
        self.size, self.ndim, self.nbytes = array.size, array.ndim, array.nbytes

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: Any) -> Temporary:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(
            part is None or part is ... or isinstance(part, slice | int | np.integer)
            for part in parts
        ):
            raise TypeError("a temporary takes only integers and slices as indices")
        # With an ellipsis even a single element is a view.
        return Temporary(self._recording, self._array[parts if ... in parts else (*parts, ...)])

    def reshape(self, *shape: Any) -> Temporary:
        view = self._array.reshape(*shape)
        if view.size and not np.may_share_memory(view, self._array):
            raise ValueError("this view of a temporary cannot be reshaped without a copy")
        return Temporary(self._recording, view)

    @property
    def T(self) -> Temporary:
        return Temporary(self._recording, self._array.T)

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        raise CaptureError("a temporary has no value to fetch: shmem.copy it into an array")

    def __repr__(self) -> str:
        return f"<temporary {self.shape} {self.dtype}>"

    def get_recorded_array(self) -> np.ndarray:
        """Return the array that represents the temporary in operations."""
        if state.recording is not self._recording:
            raise CaptureError("a temporary can be used only while its own graph is captured")
        return self._array


def _compute_checksum(array: np.ndarray) -> int:
    parts = [np.ascontiguousarray(part) for part in split_at_gaps(array) if part.nbytes]
    return hash(tuple(zlib.crc32(part.reshape(-1).view(np.uint8).data) for part in parts))


class CaptureState:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.operations: list[Operation] = []
        self.temporaries: list[np.ndarray] = []
        self.allocations: dict[int, Allocation] = {}
        self._checksums: dict[tuple, tuple[np.ndarray, int, Operation]] = {}
        self._async_work: dict[Callable[[Footprint], None], tuple[Footprint, int]] = {}
        self._was_idle = not any(work.is_busy for work in list(job.background))
        self._initial_task_count = job.background_task_count
        self.protection: WriteProtection | None = WriteProtection(not self._was_idle)
        # NumPy does not resize an array that has a weak reference, even with `refcheck=False`.
        self.owners: dict[int, weakref.ref[np.ndarray]] = {}

    def record(self, operations: Sequence[Operation]) -> None:
        footprint = Footprint(operations)
        for wait, (accesses, unawaited_count) in self._async_work.items():
            if unawaited_count > 0 and footprint.shares_data_with(accesses):
                self.operations.append(HostCall(wait, (footprint,)))
        self.operations += operations
        self._track_operands(operations)

    def record_async(
        self, step: Operation, wait: Callable[[Footprint], None], unawaited_change: int
    ) -> None:
        """Record a `step` that starts or awaits background tasks on the arrays that it lists.

        While some are not awaited, a later step that shares data with them is preceded by `wait`.
        """
        _, unawaited_count = self._async_work.get(wait, (None, 0))
        self._async_work[wait] = Footprint([step]), max(unawaited_count + unawaited_change, 0)
        self.operations.append(step)
        self._track_operands([step])

    def _track_operands(self, operations: Sequence[Operation]) -> None:
        self.allocations |= {id(each): each for each in find_used_allocations(self.job, operations)}
        tracked = []
        for operation in operations:
            for array in filter(self._can_track, (*operation.reads, *operation.writes)):
                tracked.append(array)
                key = get_address(array), array.shape, array.strides, array.dtype
                if key not in self._checksums:
                    self._checksums[key] = array, _compute_checksum(array), operation
                for base in iterate_bases(array):
                    if isinstance(base, np.ndarray) and base.flags.owndata:
                        self.owners[id(base)] = weakref.ref(base)
        assert self.protection
        self.protection.protect_operands(tracked)

    def release_arrays(self) -> None:
        protection, self.protection = self.protection, None
        if protection:
            protection.release()

    def _can_track(self, array: np.ndarray) -> bool:
        address = get_address(array)
        if address not in self.job.addresses:
            return not array.dtype.hasobject
        location = self.job.heap.locate(address)  # None for a temporary
        return location is not None and location[0] == self.job.pe

    def check_unrecorded_writes(self) -> None:
        """Find changes through aliases that have no writeable flag, such as a torch tensor."""
        if not self._was_idle or self._initial_task_count != self.job.background_task_count:
            return
        for array, checksum, operation in self._checksums.values():
            if _compute_checksum(array) == checksum:
                continue
            allocation = self.job.heap.get_allocation(array, get_address(array), "an operand")
            if allocation is None or not self.job.heap.is_exposed(allocation):
                raise CaptureError(
                    f"an array (shape {array.shape}, {array.dtype}) that {operation.describe()} "
                    "uses was changed during the capture by code that was not recorded. Use a "
                    "kernel, shmem.copy or shmem.host_call for it, or move it out of the capture."
                )
