"""Collective allocation and release of arrays in the symmetric heap."""

import gc
import math
import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, Literal

import numpy as np

from shmem.abi.layout import CACHE_LINE, HUGE_PAGE
from shmem.abi.signature import Signature
from shmem.collectives.control_exchange import exchange_objects, exchange_words
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.memory.dtype_gaps import has_gaps
from shmem.memory.heap import Allocation, find_base_allocation
from shmem.memory.quarantine import BATCH_SIZE, FreedRange
from shmem.memory.reachability import find_arrays, get_caller_variables
from shmem.scheduling.arguments import parse_count, parse_dtype, parse_shape
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import HeapError, MismatchError, format_pes

Order = Literal["C", "F"]
_MAX_NBYTES = 1 << 62
_READY, _OUT_OF_MEMORY, _UNATTACHED = range(3)  # the state of one PE's copy
_STATE_COUNT = 3
_FREE = Signature("free")
# Reading the free memory takes longer than a small allocation, so only the first, and those that
# cross a multiple of this offset, do. The others commit their pages, which fails on a full tmpfs.
_CHECK_INTERVAL = 1 << 20
# From this size, a range that is still in the cache saves more than one more exchange costs.
_MIN_EAGER_REUSE_BYTES = 128 << 10


def _parse_alignment(align: int | None) -> int:
    if align is None:
        return CACHE_LINE
    alignment = parse_count("align", align)
    if alignment & (alignment - 1) or alignment > HUGE_PAGE:
        raise ValueError(f"align must be a power of two up to {HUGE_PAGE}, not {alignment}")
    return max(alignment, CACHE_LINE)


def _reuse_batch(
    job: Job, signature: Signature, count: int, is_reusable: Callable[[FreedRange], bool]
) -> None:
    """Reuse the ranges of the first quarantined batch for which `is_reusable` holds on all PEs."""
    quarantine = job.heap.quarantine
    masks = exchange_words(job, job.world, signature, count, quarantine.test_batch(is_reusable))
    job.heap.reuse(quarantine.remove_batch(reduce(operator.and_, masks)))


def _make_alias_test(job: Job) -> Callable[[FreedRange], bool]:
    """Return a predicate that holds for a freed range if no reachable array points into it."""
    gc.collect()
    arrays = find_arrays(get_caller_variables())
    addresses = [get_address(each) for each in arrays if find_base_allocation(each) is None]
    offsets = [location[1] for location in map(job.heap.locate, addresses) if location]
    return lambda entry: not any(entry.start <= offset < entry.stop for offset in offsets)


def _allocate_range(job: Job, nbytes: int, alignment: int, signature: Signature) -> Allocation:
    """Allocate a range. If the heap is full, reuse quarantined ranges, unreferenced ones first."""
    heap = job.heap
    if nbytes >= _MIN_EAGER_REUSE_BYTES and heap.quarantine:
        _reuse_batch(job, signature, min(nbytes, _MAX_NBYTES), FreedRange.is_unreferenced)
    for searches_aliases in (False, True):
        try:
            return heap.allocate(nbytes, alignment)
        except HeapError:
            if not heap.quarantine:
                raise
        is_reusable = _make_alias_test(job) if searches_aliases else FreedRange.is_unreferenced
        for _ in range(0, len(heap.quarantine), BATCH_SIZE):
            _reuse_batch(job, signature, min(nbytes, _MAX_NBYTES), is_reusable)
    return heap.allocate(nbytes, alignment)


def _fail_layout_mismatch(job: Job, layout: tuple[tuple[int, ...], bool]) -> None:
    layouts = exchange_objects(job, job.world, Signature("allocate"), layout)
    mismatched_pe = next(pe for pe, each in enumerate(layouts) if each != layouts[0])
    calls = " but ".join(
        f"PE {pe} allocated shape {layouts[pe][0]} in order {'CF'[layouts[pe][1]]!r}"
        for pe in (0, mismatched_pe)
    )
    job.fail(MismatchError(f"{calls}. Pass the same shape and order on every PE."))


def _allocate_on_all_pes(job: Job, nbytes: int, alignment: int, signature: Signature) -> Allocation:
    """Allocate a range for which there is memory on every PE, or raise HeapError on every PE."""

    def exchange(word: int) -> list[int]:
        return exchange_words(job, job.world, signature, min(nbytes, _MAX_NBYTES), word)

    for _ in range(2):  # on the retry, no PE retains the pages of freed arrays
        try:
            allocation = _allocate_range(job, nbytes, alignment, signature)
        except HeapError:
            exchange(0)  # a MismatchError takes precedence
            raise
        is_first = allocation.offset == job.heap.free_count == 0
        is_crossing = allocation.offset // _CHECK_INTERVAL < allocation.stop // _CHECK_INTERVAL
        if not (is_first or is_crossing):
            return allocation
        # All PEs read the free memory before any commits pages, and use the minimum.
        available = job.heap.get_available_bytes(allocation) * job.n_pes // len(job.local_pes)
        available = min(exchange(min(available, _MAX_NBYTES)))
        if nbytes * job.n_pes <= available:
            return allocation
        job.heap.discard(allocation)
        exchange(0)
    raise HeapError(
        f"cannot allocate {nbytes} bytes on each of {job.n_pes} PEs: only {available} bytes "
        "of memory are free. Use smaller arrays or fewer PEs."
    )


@lru_cache(256)
def _describe_elements(
    dtype: np.dtype, order: Order, alignment: int
) -> tuple[np.ndarray, Signature]:
    """Return an empty array, on which NumPy has validated the arguments, and their signature."""
    template = np.empty(0, dtype, order)
    return template, Signature("allocate", template.dtype, alignment=alignment)


def _initialize_copy(job: Job, allocation: Allocation, array: np.ndarray, content: Any) -> int:
    """Commit and fill this PE's copy, and return its state."""
    job.heap.reserve(allocation)
    if content is not None and array.nbytes:  # NumPy also iterates over zero-size elements
        if has_gaps(array.dtype):
            array.ravel("K").view(np.uint8).fill(0)
        np.copyto(array, content)
    return _READY if job.transport.register_allocation(allocation) else _UNATTACHED


def allocate_array(shape: Any, dtype: Any, order: Order, content: Any, align: Any) -> np.ndarray:
    """Allocate a symmetric array, and initialize it with `content` unless that is None."""
    job = get_current_job()
    forbid_capture("allocating a symmetric array")
    shape, dtype, alignment = parse_shape(shape), parse_dtype(dtype), _parse_alignment(align)
    template, signature = _describe_elements(dtype, order, alignment)
    if template.ndim > 1 or not dtype.itemsize or len(shape) > 1:
        template = np.empty([0] * len(shape), dtype)  # NumPy limits the number of axes
        shape, dtype = shape + template.shape[len(shape) :], template.dtype
    if content is not None:
        content = np.asarray(content).astype(dtype, copy=False)
        content = np.broadcast_to(content, shape) if content.ndim else content
    nbytes = math.prod(shape) * dtype.itemsize

    def construct() -> np.ndarray:
        allocation = _allocate_on_all_pes(job, nbytes, alignment, signature)
        result = np.ndarray(shape, dtype, allocation, job.pe * job.layout.stride, None, order)
        heap_error = None
        try:
            state = _initialize_copy(job, allocation, result, content)
        except HeapError as error:
            heap_error, state = error, _OUT_OF_MEMORY
        except BaseException as error:
            job.abort(error)  # the other PEs wait in the next exchange
            raise
        # After this exchange all copies are initialized, so peers may access them immediately.
        layout = shape, result.flags.fnc
        word = hash(layout) // 4 * _STATE_COUNT + state
        words = exchange_words(job, job.world, signature, nbytes, word)
        if state == _READY and words.count(word) == len(words):
            return result
        if len({each // _STATE_COUNT for each in words}) > 1:
            _fail_layout_mismatch(job, layout)
        states = [each % _STATE_COUNT for each in words]
        if _OUT_OF_MEMORY in states:
            job.heap.discard(allocation)
            pes = [pe for pe, each in enumerate(states) if each == _OUT_OF_MEMORY]
            raise heap_error or HeapError(f"failed to commit {nbytes} bytes on {format_pes(pes)}")
        allocation.unattached = frozenset(pe for pe, each in enumerate(states) if each)
        return result

    return run_in_order(job, [job.world], construct)


def quiesce_allocation(job: Job, allocation: Allocation) -> None:
    """Wait for this PE's pending operations on `allocation`."""
    for resource in list(job.background):
        resource.quiesce(allocation)


def free_allocation(job: Job, allocation: Allocation) -> None:
    """Release `allocation` once no PE has pending operations on it."""
    quiesce_allocation(job, allocation)

    def release() -> None:
        _reuse_batch(job, _FREE, allocation.offset, FreedRange.is_unreferenced)
        job.heap.free(allocation)

    run_in_order(job, [job.world], release)
