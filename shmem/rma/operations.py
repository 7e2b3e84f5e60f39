"""The one-sided operations. A remote array here is already a view of that PE's copy."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shmem.abi.rma import Atomic, LockOperation, WaitCondition
from shmem.jit.rma_library import get_rma_library
from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.memory.dtype_gaps import has_gaps, split_at_gaps
from shmem.program.executable import WaitInfo
from shmem.scheduling.operation import LoweringContext, Operation, copy_values
from shmem.scheduling.wait import wait_for


@dataclass(eq=False)
class FenceOperation(Operation):
    """A memory fence, followed by a wakeup of `pe` unless it is -1."""

    pe: int = -1

    is_profiled = False
    is_one_sided = is_fence = True

    def describe(self) -> str:
        return "fence()" if self.pe < 0 else f"wake(pe={self.pe})"

    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.call(get_rma_library().notify, self.pe)

    def run(self, job: Job) -> None:
        get_rma_library().apply(get_rma_library().notify, self.pe)


class ElementSelection(NamedTuple):
    """Elements of an array in logical order: all of `view`, or the slice `part` of `view.flat`."""

    view: np.ndarray
    part: slice | None = None

    @classmethod
    def select(cls, array: np.ndarray, count: int, stride: int) -> ElementSelection:
        part = slice(0, count * stride, stride)
        if array.ndim < 2 or array.flags.c_contiguous:
            return cls(array.reshape(-1)[part])
        return cls(array, None if count == array.size else part)


def _get_memmove_call(target: np.ndarray, source: np.ndarray) -> tuple[int, ...] | None:
    if target.flags.c_contiguous and source.flags.c_contiguous and not has_gaps(target.dtype):
        return get_rma_library().move, get_address(target), get_address(source), source.nbytes
    return None


def copy_elements(target: ElementSelection, source: ElementSelection) -> None:
    if memmove := _get_memmove_call(target.view, source.view):
        get_rma_library().apply(*memmove)
        return
    values = source.view.flat[source.part] if source.part else source.view
    if not target.part:
        copy_values(target.view, values.reshape(target.view.shape))
        return
    parts = zip(split_at_gaps(target.view), split_at_gaps(values.copy()), strict=True)
    for target_part, source_part in parts:
        target_part.flat[target.part] = source_part


class RmaOperation(Operation):
    """A put or a get. It writes only the elements that it transfers."""

    is_one_sided = True

    def __init__(
        self,
        call: str,
        pe: int,
        target: np.ndarray,
        source: np.ndarray,
        count: int,
        strides: tuple[int, int] = (1, 1),
    ) -> None:
        self._call, self._pe, self._count = call, pe, count
        self._target = ElementSelection.select(target, count, strides[0])
        self._source = ElementSelection.select(source, count, strides[1])

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return (self._source.view,)

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return (self._target.view,)

    def describe(self) -> str:
        return f"{self._call}(count={self._count}, dtype={self._source.view.dtype}, pe={self._pe})"

    def emit(self, lowering: LoweringContext) -> None:
        if memmove := _get_memmove_call(self._target.view, self._source.view):
            lowering.builder.call(*memmove)
        else:
            lowering.builder.call(lambda: self.run(lowering.job))

    def run(self, job: Job) -> None:
        copy_elements(self._target, self._source)


def wait_for_result(job: Job, call: str, primitive: int, *arguments: int) -> int:
    """Retry `primitive(*arguments, result_address)` until it succeeds, and return the result."""
    result = ctypes.c_int64()
    condition = primitive, *arguments, ctypes.addressof(result)
    if not get_rma_library().apply(*condition):
        wait_for(job, call, None, *condition)
    return result.value


@dataclass(eq=False)
class AtomicOperation(Operation):
    """An atomic operation on one element. `value` and `cond` are 0-d arrays of its dtype."""

    call: str
    pe: int
    operation: Atomic
    element: np.ndarray
    is_fetching: bool  # whether the caller uses the old value
    value: np.ndarray | None = None
    cond: np.ndarray | None = None

    is_one_sided = allows_concurrent_access = True

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return (self.element,)

    writes = reads

    def describe(self) -> str:
        operation = self.operation.name.lower()
        return f"{self.call}(op={operation}, dtype={self.element.dtype}, pe={self.pe})"

    def arguments(self, address: int) -> tuple[int, ...]:
        word_dtype, values = f"i{self.element.itemsize}", (self.value, self.cond)
        words = [0 if each is None else int(each.view(word_dtype)) for each in values]
        return int(self.operation), address, id(self.element.dtype), *words

    def emit(self, lowering: LoweringContext) -> None:
        arguments = self.arguments(get_address(self.element))
        if lowering.job.transport.needs_atomic_lock:
            label = WaitInfo(self.call, None)
            lowering.builder.wait(label, get_rma_library().try_update, *arguments, self.pe, 0)
        else:
            lowering.builder.call(get_rma_library().update, *arguments)

    def run(self, job: Job) -> None:
        self._fetch_word(job)

    def fetch(self, job: Job) -> np.ndarray:
        """Run the operation, and return the old value."""
        word = np.array(self._fetch_word(job), np.int64)
        return word.astype(f"i{self.element.itemsize}").view(self.element.dtype)

    def _fetch_word(self, job: Job) -> int:
        arguments = self.arguments(get_address(self.element))
        return wait_for_result(job, self.call, get_rma_library().try_update, *arguments, self.pe)


@dataclass(eq=False)
class WaitOperation(Operation):
    """A wait for a condition on elements of this PE's copy of a symmetric array."""

    call: str
    label: str  # `call` with the comparison, for reports of long waits
    condition: WaitCondition
    elements: np.ndarray
    indices: np.ndarray
    owners: Sequence[np.ndarray | None]  # the other arrays that `condition` points into

    may_wait = allows_concurrent_access = True

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return (self.elements,)

    def describe(self) -> str:
        return f"{self.call}(dtype={self.elements.dtype})"

    def _get_poll_call(self) -> tuple[int, int]:
        return get_rma_library().search, ctypes.addressof(self.condition)

    def test(self) -> bool:
        return bool(get_rma_library().apply(*self._get_poll_call()))

    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.keep_alive(self)
        lowering.builder.wait(WaitInfo(self.label, None), *self._get_poll_call())

    def run(self, job: Job) -> None:
        wait_for(job, self.label, None, *self._get_poll_call())


@dataclass
class LockWord:
    job: Job
    call: str
    word: np.ndarray  # a view of PE 0's copy

    def apply(self, operation: LockOperation) -> int:
        """Return the ticket for ENQUEUE, and otherwise a `LockStatus`."""
        return self._run_primitive(get_rma_library().try_lock_operation, operation)

    def wait_for_ticket(self, ticket: int) -> int:
        """Return a `LockStatus` once `ticket` holds the lock, or the holder has finalized."""
        return self._run_primitive(get_rma_library().poll_lock_ticket, ticket)

    def _run_primitive(self, primitive: int, argument: int) -> int:
        return wait_for_result(self.job, self.call, primitive, get_address(self.word), argument)
