"""The fast path of `alltoallv` and `collect`. See `table`."""

from ctypes import Structure, c_int32, sizeof

from shmem.abi.executor import C_CONTIGUOUS, WRITEABLE
from shmem.abi.layout import WORD
from shmem.native.cpython import (
    SIGNED,
    as_array,
    as_dtype,
    call_function,
    decref,
    fall_back,
    get_item,
    get_length,
    get_type,
    new_reference,
)
from shmem.native.dispatch.aliasing import has_overlap, may_map_one_file
from shmem.native.dispatch.arguments import get_valid_size, read_index
from shmem.native.dispatch.collectives import (
    N_COMMON,
    SOURCE,
    TARGET,
    as_binder,
    as_inputs,
    find_ready_binder,
    run_in_order,
)
from shmem.native.executor import as_context
from shmem.native.intrinsics import as_words, get_runtime, make_accessor, memmove
from shmem.native.synchronization import as_comm
from shmem.native.toolchain import export

_BIG_ENDIAN = ord(">")
_HALF_WORD = sizeof(c_int32)


class _Int32(Structure):
    _fields_ = (("value", c_int32),)


_as_int32 = make_accessor(_Int32)


@export
def read_counts(counts: int, size: int, row: int) -> int:
    """Copy a list or tuple of ints, or an int32 or int64 array, into a row. Return 0 on failure."""
    if get_type(counts) == get_runtime().ndarray:
        array = as_array(counts)
        dtype = as_dtype(array.dtype)
        is_integer = dtype.kind == SIGNED and dtype.byte_order != _BIG_ENDIAN
        if not is_integer or dtype.itemsize < _HALF_WORD or array.ndim != 1:
            return False
        if get_valid_size(counts, C_CONTIGUOUS) != size:
            return False
        if dtype.itemsize == WORD:
            memmove(row, array.data, WORD * size)
        for index in range(size if dtype.itemsize == _HALF_WORD else 0):
            as_words(row)[index] = _as_int32(array.data + _HALF_WORD * index).value
        return True
    if get_length(counts) != size:
        return False
    for index in range(size):
        value = read_index(get_item(counts, index))
        if value < 0:
            return False
        as_words(row)[index] = value
    return True


@export
def run_alltoallv(self: int, arguments: int, n_arguments: int) -> int:
    """As `run_cached`, with alltoallv's count arrays last. Returns the receive counts."""
    runtime = get_runtime()
    address = find_ready_binder(arguments)
    if address == 0:
        return fall_back()
    binder = as_binder(address)

    values = as_words(arguments)
    target, source = as_array(values[TARGET]), as_array(values[SOURCE])
    target_size = get_valid_size(values[TARGET], WRITEABLE | C_CONTIGUOUS)
    source_size = get_valid_size(values[SOURCE], C_CONTIGUOUS)
    target_bytes, source_bytes = target_size * binder.itemsize, source_size * binder.itemsize
    is_eligible = (target_size >= 0) & (source_size >= 0)
    is_eligible &= (target.ndim == source.ndim) & (source.ndim > 0)
    is_eligible &= not has_overlap(target.data, target_bytes, source.data, source_bytes)
    is_eligible &= not may_map_one_file(values[TARGET], values[SOURCE])
    row_bytes = binder.itemsize
    for axis in range(1, source.ndim if is_eligible else 0):
        is_eligible &= as_words(target.shape)[axis] == as_words(source.shape)[axis]
        row_bytes *= as_words(source.shape)[axis]
    size = as_comm(binder.comm).size
    for index in range(n_arguments - N_COMMON):
        counts, row = values[N_COMMON + index], binder.table + WORD * size * index
        if binder.count_mask >> index & 1:
            is_eligible = is_eligible and read_counts(counts, size, row) != 0
        else:
            is_eligible &= counts == runtime.none
    if not is_eligible:
        return fall_back()

    runtime.alltoallv_hits += 1
    inputs = as_inputs(as_context(binder.context).registers)
    inputs.target, inputs.source, inputs.nbytes = target.data, source.data, row_bytes
    inputs.target_rows, inputs.source_rows = as_words(target.shape)[0], as_words(source.shape)[0]
    copy_counts = new_reference(binder.copy_counts)  # the entry may be gone after the run
    succeeded = run_in_order(binder, max(target_bytes, source_bytes))
    counts = call_function(copy_counts, 0, 0, 0) if succeeded else 0
    decref(copy_counts)
    return counts
