"""The fast path of RMA, atomics, waits and locks: from a call's arguments to a primitive.

It handles only valid calls, and falls back with no effect otherwise. The arguments are Python
objects, or the descriptors of `call_sites`; only `run_rma` needs the GIL.
"""

import numpy as np

from shmem.abi.executor import C_CONTIGUOUS, WRITEABLE
from shmem.abi.layout import WORD
from shmem.abi.rma import (
    Atomic,
    Comparison,
    LockOperation,
    LockStatus,
    ResultType,
    RmaOpcode,
    WaitMode,
)
from shmem.abi.tuning import KEEP_GIL_COPY_BYTES
from shmem.native.atomic_domain_lock import enter_domain, leave_domain
from shmem.native.atomics import as_double, as_single
from shmem.native.backoff import YIELD_NS, as_backoff, back_off
from shmem.native.cpython import (
    FLOAT,
    acquire_gil,
    as_array,
    as_dtype,
    fall_back,
    from_double,
    from_word,
    holds_gil,
    new_reference,
    release_gil,
)
from shmem.native.dispatch.arguments import (
    get_element_type,
    get_remote_address,
    get_remote_element,
    get_stride,
    get_valid_size,
    is_dense,
    is_fast_path_blocked,
    read_index,
    read_value,
)
from shmem.native.intrinsics import alloca_zeroed, as_words, get_runtime, read_clock, sched_yield
from shmem.native.locks import apply_lock_operation
from shmem.native.rma import (
    apply_atomic,
    as_condition,
    copy_contiguous,
    copy_strided,
    is_satisfied,
    wake_pe,
)
from shmem.native.toolchain import export, external, native

_from_unsigned = external("PyLong_FromUnsignedLongLong", 1)

# Longer strided copies are left to NumPy, which releases the GIL.
_MAX_STRIDED_COUNT = 1 << 14
_FALLBACK = ResultType.FALLBACK.value
_ATOMIC_ARGUMENT_COUNT = 7  # of `run_rma`


@export
def _try_copy(address: int, is_put: int, has_steps: int) -> int:
    arguments = as_words(address)
    target, source, pe = arguments[0], arguments[1], read_index(arguments[2])
    target_size, source_size = get_valid_size(target, WRITEABLE), get_valid_size(source, 0)
    if min(target_size, source_size) < 0 or as_array(target).dtype != as_array(source).dtype:
        return _FALLBACK
    if not is_dense(as_array(target).dtype):
        return _FALLBACK
    remote = (
        get_remote_address(target, target_size, pe, 1)
        if is_put
        else get_remote_address(source, source_size, pe, 0)
    )
    target_stride, source_stride, count = get_stride(target), get_stride(source), source_size
    itemsize, bsize = as_dtype(as_array(target).dtype).itemsize, 1
    if has_steps:
        tst, sst = read_index(arguments[4]), read_index(arguments[5])
        bsize = read_index(arguments[6])
        is_dense_block = bsize == 1 or target_stride == source_stride == itemsize
        if not (1 <= bsize <= min(tst, sst) and is_dense_block):
            return _FALLBACK
        target_size, source_size = (
            (target_size - bsize) // tst + 1,
            (source_size - bsize) // sst + 1,
        )
        target_stride, source_stride = target_stride * tst, source_stride * sst
        count = min(target_size, source_size)
    if arguments[3] != get_runtime().none:
        count = read_index(arguments[3])
    if remote == 0 or not 0 <= count <= min(target_size, source_size):
        return _FALLBACK

    target_address = remote if is_put else as_array(target).data
    source_address = as_array(source).data if is_put else remote
    itemsize *= bsize
    if target_stride == source_stride == itemsize:
        copy_contiguous(target_address, source_address, count * itemsize)
    else:
        extent = count * (abs(target_stride) + abs(source_stride)) + itemsize
        if count * bsize > _MAX_STRIDED_COUNT or abs(target_address - source_address) < extent:
            return _FALLBACK  # too long, or the arrays may overlap
        copy_strided(target_address, source_address, itemsize, count, target_stride, source_stride)
    if is_put:
        wake_pe(pe)
    return ResultType.NONE.value


@export
def _try_signal(pe: int, arguments: int, put_arguments: int) -> int:
    """Validate the signal, make the put if `put_arguments` is not 0, and then signal `pe`."""
    signal, operation = as_words(arguments)[0], read_index(as_words(arguments)[2])
    value = alloca_zeroed()
    element = get_remote_element(signal, pe, 1)
    if element == 0 or not Atomic.SET.value <= operation <= Atomic.ADD.value:
        return _FALLBACK
    dtype = as_array(signal).dtype
    if as_dtype(dtype).kind == FLOAT or not read_value(as_words(arguments)[1], dtype, value):
        return _FALLBACK
    if put_arguments and get_runtime().spans_hosts:
        source = as_words(put_arguments)[1]
        count = get_valid_size(source, 0)
        # A long copy would wait for the GIL inside the domain lock, and block the other hosts.
        if count < 0 or count * as_dtype(as_array(source).dtype).itemsize > KEEP_GIL_COPY_BYTES:
            return _FALLBACK
    if not enter_domain(pe):  # before the put, which must not be made twice
        return _FALLBACK
    result_type = _try_copy(put_arguments, 1, 0) if put_arguments else ResultType.NONE.value
    if result_type:
        apply_atomic(operation, element, dtype, as_words(value)[0], 0)
        wake_pe(pe)
    leave_domain(pe)
    return result_type


@export
def _try_atomic(address: int, result: int) -> int:
    runtime = get_runtime()
    absent, arguments = runtime.absent, as_words(address)
    operation, target, fetch = read_index(arguments[0]), arguments[1], arguments[5]
    pe = runtime.my_pe if arguments[2] == absent else read_index(arguments[2])
    writes = operation != Atomic.FETCH.value
    element = get_remote_element(target, pe, writes) if operation >= 0 else 0
    if element == 0:
        return _FALLBACK
    dtype, values = as_array(target).dtype, alloca_zeroed()
    if writes:
        if as_dtype(dtype).kind == FLOAT and operation > Atomic.ADD.value:
            return _FALLBACK
        if not read_value(arguments[3], dtype, values):
            return _FALLBACK
    compares, fetches = operation == Atomic.COMPARE_SWAP.value, fetch != absent
    if compares and not read_value(arguments[4], dtype, values + WORD):
        return _FALLBACK
    if fetches and (get_valid_size(fetch, WRITEABLE) != 1 or as_array(fetch).dtype != dtype):
        return _FALLBACK
    if writes and not enter_domain(pe):
        return _FALLBACK
    value, cond = as_words(values)[0], as_words(values)[1]
    as_words(result)[0] = apply_atomic(operation, element, dtype, value, cond)
    if writes:
        leave_domain(pe)
        wake_pe(pe)
    if fetches:
        copy_contiguous(as_array(fetch).data, result, as_dtype(dtype).itemsize)
    return get_element_type(target)


@export
def spin_for_condition(condition: int) -> int:
    """Spin and yield. A longer wait falls back to the executor, which sleeps and monitors it."""
    backoff = alloca_zeroed()
    as_backoff(backoff).holds_gil = 1
    thread = found = 0
    while not found:
        if not back_off(backoff):
            if not as_backoff(backoff).holds_gil:
                break
            thread = release_gil() if holds_gil() else 0
            as_backoff(backoff).holds_gil = 0
            as_backoff(backoff).deadline = read_clock() + YIELD_NS
        found = is_satisfied(condition)
    if thread:
        acquire_gil(thread)
    return found


@native
def _yield_if_oversubscribed() -> None:
    """Yield after a failed poll if there are more PEs than cores: the peer may need this core."""
    if get_runtime().spin_count == 0:
        sched_yield()


@native
def _is_integer_array(array: int) -> int:
    return ResultType.SIGNED.value <= get_element_type(array) <= ResultType.UNSIGNED.value


@export
def _init_condition(address: int, record: int, value: int) -> int:
    """Fill the WaitCondition at `record`, with its scalar at `value`. Return 0 to fall back."""
    runtime, arguments, condition = get_runtime(), as_words(address), as_condition(record)
    elements, values, status, indices = arguments[1], arguments[3], arguments[5], arguments[6]
    condition.mode, condition.comparison = read_index(arguments[0]), read_index(arguments[2])
    condition.count = count = get_valid_size(elements, 0)
    if not get_remote_address(elements, count, runtime.my_pe, 0) or not _is_integer_array(elements):
        return 0
    condition.dtype, condition.elements = as_array(elements).dtype, as_array(elements).data
    condition.element_stride = get_stride(elements)
    if arguments[4] == runtime.true:
        if get_valid_size(values, 0) < count or as_array(values).dtype != condition.dtype:
            return 0
        condition.values, condition.value_stride = as_array(values).data, get_stride(values)
        is_eligible = _is_integer_array(values)
    else:
        condition.values, is_eligible = value, read_value(values, condition.dtype, value)
    if status != runtime.none:
        if get_valid_size(status, C_CONTIGUOUS) < count or not _is_integer_array(status):
            return 0
        condition.excluded, condition.excluded_width = as_array(status).data, get_stride(status)
    if condition.mode == WaitMode.SOME.value:
        condition.indices = as_array(indices).data
    is_eligible &= Comparison.LT.value <= condition.comparison <= Comparison.GE.value
    return is_eligible & ((condition.mode != WaitMode.ONE.value) | (count == 1))


@export
def _test_or_wait(address: int, waits: int, result: int) -> int:
    record = alloca_zeroed()
    if not _init_condition(address, record, alloca_zeroed()):
        return _FALLBACK
    condition = as_condition(record)
    mode = condition.mode
    found = is_satisfied(record)
    if waits and not found and not spin_for_condition(record):
        return _FALLBACK
    if not found:
        _yield_if_oversubscribed()
    as_words(result)[0] = condition.result
    if mode >= WaitMode.ANY.value:
        return ResultType.SIGNED.value
    if waits:
        return get_element_type(as_words(address)[1])
    as_words(result)[0] = found
    return ResultType.BOOL.value


@export
def _try_lock_call(code: int, lock: int, result: int) -> int:
    element = get_remote_element(lock, 0, 1)
    if element == 0 or as_array(lock).dtype != get_runtime().int64_dtype:
        return _FALLBACK
    releases = code == RmaOpcode.CLEAR_LOCK.value
    operation = LockOperation.RELEASE.value if releases else LockOperation.TRY.value
    if not enter_domain(0):
        return _FALLBACK
    status = apply_lock_operation(operation, element)
    leave_domain(0)
    as_words(result)[0] = status == LockStatus.BUSY.value
    if code == RmaOpcode.TEST_LOCK.value and status < LockStatus.ABANDONED.value:
        if status == LockStatus.BUSY.value:
            _yield_if_oversubscribed()
        return ResultType.BOOL.value
    return ResultType.NONE.value if status == LockStatus.DONE.value else _FALLBACK


@native
def _are_valid_pes(pes: int) -> bool:
    runtime, count = get_runtime(), get_valid_size(pes, C_CONTIGUOUS)
    if count < 0:
        return bool(0 <= read_index(pes) < runtime.n_pes)
    is_valid = as_array(pes).dtype == runtime.int64_dtype
    for index in range(count if is_valid else 0):
        is_valid &= 0 <= as_words(as_array(pes).data)[index] < runtime.n_pes
    return bool(is_valid)


@export
def dispatch_rma(objects: int, result: int) -> int:
    """Run the call whose RmaOpcode and arguments are at `objects`, and return a ResultType."""
    runtime = get_runtime()
    if is_fast_path_blocked(True):
        return _FALLBACK
    code, address = read_index(as_words(objects)[0]), objects + WORD
    arguments = as_words(address)
    if code <= RmaOpcode.STRIDED_GET.value:
        is_put = (code == RmaOpcode.PUT.value) | (code == RmaOpcode.STRIDED_PUT.value)
        return _try_copy(address, is_put, code >= RmaOpcode.STRIDED_PUT.value)
    if code == RmaOpcode.PUT_SIGNAL.value:
        return _try_signal(read_index(arguments[2]), address + 4 * WORD, address)
    if code == RmaOpcode.SIGNAL.value:
        return _try_signal(read_index(arguments[0]), address + WORD, 0)
    if code == RmaOpcode.UPDATE.value:
        return _try_atomic(address, result)
    if code <= RmaOpcode.WAIT.value:
        return _test_or_wait(address, code == RmaOpcode.WAIT.value, result)
    if code <= RmaOpcode.CLEAR_LOCK.value:
        return _try_lock_call(code, arguments[0], result)
    if code == RmaOpcode.PE_FENCE.value and not _are_valid_pes(arguments[0]):
        return _FALLBACK
    if code in (RmaOpcode.FENCE.value, RmaOpcode.PE_FENCE.value):
        wake_pe(-1)
        return ResultType.NONE.value
    if code == RmaOpcode.POINTER.value:
        size = get_valid_size(arguments[0], 0)
        as_words(result)[0] = get_remote_address(arguments[0], size, read_index(arguments[1]), 1)
        return ResultType.SIGNED.value if as_words(result)[0] else _FALLBACK
    as_words(result)[0] = runtime.my_pe if code == RmaOpcode.MY_PE.value else runtime.n_pes
    return ResultType.SIGNED.value


@native
def _is_put_or_get(arguments: int, n_arguments: int) -> bool:
    """Return whether the call is a put or get. `p` and `g` have one more argument than atomics."""
    code = read_index(as_words(arguments)[0])
    if code == RmaOpcode.UPDATE.value:
        return n_arguments > _ATOMIC_ARGUMENT_COUNT
    return bool(code <= RmaOpcode.STRIDED_GET.value or code == RmaOpcode.PUT_SIGNAL.value)


@export
def run_rma(self: int, arguments: int, n_arguments: int) -> int:
    """run_rma(RmaOpcode, *arguments) -> the result, or True for a call that has none"""
    runtime = get_runtime()
    if runtime.fast_path_blockers and _is_put_or_get(arguments, n_arguments):
        return fall_back()  # it may have to wait for a stream
    result = alloca_zeroed()
    result_type = dispatch_rma(arguments, result)
    runtime.rma_hits += result_type != _FALLBACK
    word = as_words(result)[0]
    if result_type == ResultType.SIGNED.value:
        return from_word(word)
    if result_type == ResultType.UNSIGNED.value:
        return _from_unsigned(word)
    if result_type >= ResultType.FLOAT32.value:
        is_double = result_type == ResultType.FLOAT64.value
        return from_double(as_double(word) if is_double else np.float64(as_single(word)))
    if result_type == ResultType.BOOL.value:
        return new_reference(runtime.true if word else runtime.false)
    return new_reference(runtime.true) if result_type else fall_back()
