"""Support for building a composite call, such as a fused kernel, from other calls."""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.compute.repeater import Repeater, layout_cache
from shmem.job.job import Job, JobLocal
from shmem.job.lifecycle import get_current_job
from shmem.memory.aliasing import may_alias
from shmem.memory.foreign import try_view_foreign
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_dtype, parse_shape
from shmem.scheduling.operands import Buffer
from shmem.scheduling.recording import Temporary
from shmem.scheduling.stream import Stream, get_task_queue
from shmem.system.errors import HeapError

__all__ = ["Repeater", "can_run_now", "is_capturing", "layout_cache", "may_overlap", "scratch"]

# If a slot's busy buffers exceed this total, a request with `stream` synchronizes that stream.
_MAX_PENDING_BYTES = 256 << 20


class _ScratchBuffer(np.ndarray):
    """Scratch memory. NumPy keeps a base of another type, so views keep `view_ref` alive."""

    view_ref: weakref.ref[np.ndarray]


_Slots = dict[str, list[_ScratchBuffer]]


class _ScratchPool(threading.local):
    def __init__(self, job: Job) -> None:
        self.eager: _Slots = {}
        self.by_stream: weakref.WeakKeyDictionary[Stream, _Slots] = weakref.WeakKeyDictionary()


_scratch_pool = JobLocal(_ScratchPool)


def is_capturing() -> bool:
    """Return whether this thread's calls are being recorded in a graph."""
    return recording.state.recording is not None


def can_run_now(*arrays: object) -> bool:
    """Return whether a call without a stream may pass `arrays` to NumPy instead of a host kernel.

    This is False for temporaries, subclasses and freed arrays, and during capture or profiling.
    """
    return dispatch.are_eligible(arrays) is True


def may_overlap(first: Buffer, second: Buffer) -> bool:
    """Extend `numpy.may_share_memory` to graph temporaries and to two mappings of one file."""
    if isinstance(first, Temporary):
        first = first.get_recorded_array()
    if isinstance(second, Temporary):
        second = second.get_recorded_array()
    return may_alias(try_view_foreign(first), try_view_foreign(second))


def scratch(
    shape: int | Sequence[int], dtype: Any = float, stream: Stream | None = None, slot: str = ""
) -> np.ndarray:
    """Return an array for intermediate results, which collectives read in place like a heap array.

    The call is not collective, and may be captured. This thread's later requests with the same
    `stream` and `slot` reuse the memory once no view or pending call refers to the array.
    """
    job = get_current_job()
    is_hashable = type(shape) is tuple and isinstance(dtype, np.dtype)
    shape, dtype, nbytes = (_parse_layout_cached if is_hashable else _parse_layout)(shape, dtype)
    pool = _scratch_pool.get(job)
    slots = pool.eager
    if stream is not None:
        get_task_queue(stream)
        slots = pool.by_stream.setdefault(stream, {})
    buffers = [] if is_capturing() else slots.setdefault(slot, [])
    buffer = _take_idle_buffer(buffers, nbytes)
    is_backlogged = buffer is None and len(buffers) > 1
    if is_backlogged and stream is not None and sum(map(len, buffers)) > _MAX_PENDING_BYTES:
        stream.synchronize()
        buffer = _take_idle_buffer(buffers, nbytes)
    if buffer is None:
        buffer = _allocate_buffer(job, nbytes)
    array = np.ndarray(shape, dtype, buffer)
    buffer.view_ref = weakref.ref(array)
    buffers.append(buffer)
    return array


def _parse_layout(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype, int]:
    shape, dtype = parse_shape(shape), parse_dtype(dtype)
    return shape, dtype, math.prod(shape) * dtype.itemsize


_parse_layout_cached = lru_cache(256)(_parse_layout)


def _take_idle_buffer(buffers: list[_ScratchBuffer], nbytes: int) -> _ScratchBuffer | None:
    """Remove all idle buffers from `buffers`, and return the largest if it holds `nbytes`."""
    if len(buffers) == 1 and buffers[0].view_ref() is None and len(buffers[0]) >= nbytes:
        return buffers.pop()
    idle = {id(buffer): buffer for buffer in buffers if buffer.view_ref() is None}
    buffers[:] = [buffer for buffer in buffers if id(buffer) not in idle]
    largest = max(idle.values(), key=len, default=None)
    return largest if largest is not None and len(largest) >= nbytes else None


def _allocate_buffer(job: Job, nbytes: int) -> _ScratchBuffer:
    try:
        offset = job.arena.allocate(nbytes)
    except HeapError:  # private memory gives the same results, with the staged protocol
        return _ScratchBuffer(nbytes, np.uint8)
    memory = _ScratchBuffer(nbytes, np.uint8, job.segment.buffer, offset)
    weakref.finalize(memory, job.arena.defer_free, offset).atexit = False
    job.arena.reserve(offset, nbytes, sharers=len(job.local_pes))
    return memory
