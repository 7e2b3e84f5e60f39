"""The RMA primitives on validated addresses, for fast paths, Python and programs alike."""

import numpy as np

from shmem.abi.layout import WORD, PeState
from shmem.abi.rma import Atomic, WaitCondition, WaitMode
from shmem.abi.tuning import KEEP_GIL_COPY_BYTES
from shmem.native.atomic_domain_lock import enter_domain, get_pe_state, leave_domain
from shmem.native.atomics import as_double, as_single, atomic_access, double_to_bits, single_to_bits
from shmem.native.backoff import ring_doorbell
from shmem.native.cpython import (
    FLOAT,
    SIGNED,
    acquire_gil,
    as_dtype,
    from_word,
    holds_gil,
    release_gil,
    to_word,
)
from shmem.native.intrinsics import (
    alloca_zeroed,
    as_words,
    call_pointer,
    full_fence,
    get_runtime,
    make_accessor,
    memmove,
    move_half_line,
    move_half_word,
    move_word,
    move_word_pair,
)
from shmem.native.memcpy import CACHED_STORES, copy_bytes, copy_for_peer
from shmem.native.toolchain import export, native

as_condition = make_accessor(WaitCondition)

_DOORBELL = PeState.doorbell.offset
_TOP_BIT = -(1 << 63)


@export
def wake_pe(pe: int) -> int:
    """Wake `pe` after a write that it may be waiting for. With -1, only issue the fence."""
    full_fence()
    if pe >= 0:
        ring_doorbell(get_pe_state(pe) + _DOORBELL)
    return 0


@export
def apply_atomic(operation: int, address: int, dtype: int, value: int, cond: int) -> int:
    """Apply an Atomic to an element, and return its old value."""
    kind, width = as_dtype(dtype).kind, as_dtype(dtype).itemsize
    if kind == FLOAT and operation == Atomic.ADD.value:
        old = atomic_access(Atomic.FETCH.value, address, width, 0, 0)
        while True:
            if width == WORD:
                total = double_to_bits(as_double(old) + as_double(value))
            else:
                total = np.int64(single_to_bits(as_single(old) + as_single(value)))
            observed = atomic_access(Atomic.COMPARE_SWAP.value, address, width, total, old)
            if observed == old:
                return old
            old = observed
    unused_bits = 64 - 8 * width if kind == SIGNED else 0
    return atomic_access(operation, address, width, value, cond) << unused_bits >> unused_bits


@native
def _is_in_peer_slice(address: int) -> bool:
    runtime = get_runtime()
    is_in_segment = runtime.heap_start <= address < runtime.segment_end
    return bool(is_in_segment and (address - runtime.heap_start) // runtime.stride != runtime.my_pe)


@export
def copy_contiguous(target: int, source: int, nbytes: int) -> int:
    if 0 < nbytes <= WORD and (nbytes | target | source) & (nbytes - 1) == 0:
        # It may be a flag. memmove can store twice, and so undo the receiver's resetting of it.
        value = atomic_access(Atomic.FETCH.value, source, nbytes, 0, 0)
        atomic_access(Atomic.SET.value, target, nbytes, value, 0)
        return 0
    runtime = get_runtime()
    thread = release_gil() if nbytes > KEEP_GIL_COPY_BYTES and holds_gil() else 0
    if nbytes >= runtime.remote_streaming_bytes and _is_in_peer_slice(target):
        copy_for_peer(target, source, nbytes)
    else:
        copy_bytes(target, source, nbytes, CACHED_STORES)
    if thread:
        acquire_gil(thread)
    return 0


@export
def copy_strided(
    target: int, source: int, itemsize: int, count: int, target_stride: int, source_stride: int
) -> int:
    if itemsize == WORD:
        for index in range(count):
            move_word(target + index * target_stride, source + index * source_stride)
    elif itemsize == WORD // 2:
        for index in range(count):
            move_half_word(target + index * target_stride, source + index * source_stride)
    elif itemsize == 2 * WORD:
        for index in range(count):
            move_word_pair(target + index * target_stride, source + index * source_stride)
    elif itemsize == 4 * WORD:
        for index in range(count):
            move_half_line(target + index * target_stride, source + index * source_stride)
    else:
        for index in range(count):
            memmove(target + index * target_stride, source + index * source_stride, itemsize)
    return 0


@export
def move(arguments: int) -> int:
    """For CALL: (target, source, nbytes)."""
    values = as_words(arguments)
    return copy_contiguous(values[0], values[1], values[2])


@export
def update(arguments: int) -> int:
    """For CALL, where there is no domain lock: (Atomic, address, dtype, value, cond)."""
    values = as_words(arguments)
    apply_atomic(values[0], values[1], values[2], values[3], values[4])
    return 0


@export
def try_update(arguments: int) -> int:
    """For WAIT: as for `update`, then (PE, address for the old value or 0)."""
    values = as_words(arguments)
    if not enter_domain(values[5]):
        return 0
    old = apply_atomic(values[0], values[1], values[2], values[3], values[4])
    leave_domain(values[5])
    if values[6]:
        as_words(values[6])[0] = old
    return 1


@export
def notify(arguments: int) -> int:
    """For CALL: (pe)."""
    return wake_pe(as_words(arguments)[0])


@export
def is_satisfied(condition_address: int) -> int:
    """Test each element of a WaitCondition once, and return whether the condition holds."""
    condition = as_condition(condition_address)
    mode, dtype = condition.mode, condition.dtype
    bias = 0 if as_dtype(dtype).kind == SIGNED else _TOP_BIT
    first = 0
    if mode == WaitMode.ANY.value and condition.count:
        # Repeated calls must eventually return every element that satisfies the condition.
        runtime = get_runtime()
        runtime.seed = runtime.seed * 0x5851F42D4C957F2D + 1
        first = (runtime.seed >> 32 & 0x7FFFFFFF) % condition.count
    candidates = found = 0
    for step in range(condition.satisfied_count, condition.count):
        index = first + step - (condition.count if first + step >= condition.count else 0)
        status = condition.excluded + index * condition.excluded_width
        if status and atomic_access(Atomic.FETCH.value, status, condition.excluded_width, 0, 0):
            continue
        candidates += 1
        element = condition.elements + index * condition.element_stride
        observed = apply_atomic(Atomic.FETCH.value, element, dtype, 0, 0)
        operand = condition.values + index * condition.value_stride
        value = apply_atomic(Atomic.FETCH.value, operand, dtype, 0, 0)
        order = 1 + (observed ^ bias > value ^ bias) - (observed ^ bias < value ^ bias)
        if not condition.comparison >> order & 1:
            if mode == WaitMode.ALL.value:
                condition.satisfied_count = step
                return 0
        elif mode == WaitMode.SOME.value:
            as_words(condition.indices)[found] = index
            found += 1
        elif mode != WaitMode.ALL.value:
            condition.result = index if mode == WaitMode.ANY.value else observed
            return 1
    condition.result = -1 if mode == WaitMode.ANY.value else found
    return (mode == WaitMode.ALL.value) | (found > 0) | (candidates == 0)


@export
def search(arguments: int) -> int:
    """For WAIT: (WaitCondition)."""
    return is_satisfied(as_words(arguments)[0])


@export
def apply(self: int, arguments: int, n_arguments: int) -> int:
    """apply(function, *words): call a primitive from Python. Words that are omitted are 0."""
    values = alloca_zeroed()
    for index in range(n_arguments):
        as_words(values)[index] = to_word(as_words(arguments)[index])
    return from_word(call_pointer(as_words(values)[0], values + WORD))
