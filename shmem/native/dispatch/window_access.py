"""The fast path of a window's accesses. `mpi4py.window_access` is its slow path."""

from typing import Any

from numba import types

from shmem.abi.executor import C_CONTIGUOUS, WRITEABLE
from shmem.abi.layout import CACHE_LINE, WORD
from shmem.abi.tuning import KEEP_GIL_COPY_BYTES
from shmem.abi.window import (
    HAS_COMPARE,
    HAS_ORIGIN,
    HAS_RESULT,
    IS_ATOMIC,
    IS_SINGLE,
    KEEPS,
    MEMBER_BYTES,
    REPLACES,
    STATE_BYTES,
    AccessBinder,
    WindowControl,
)
from shmem.native.cma import read_cma, write_cma
from shmem.native.cpython import (
    acquire_gil,
    as_array,
    as_dtype,
    decref,
    fall_back,
    get_type,
    list_item,
    list_size,
    make_bytes,
    new_reference,
    release_gil,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.arguments import get_valid_size, read_index
from shmem.native.dispatch.buffer_specs import get_canonical
from shmem.native.dispatch.foreign import view_operand
from shmem.native.dispatch.strided import ITEMS_BYTES, as_items, copy_packed, locate_items
from shmem.native.dispatch.table import as_slot, find_slot
from shmem.native.dispatch.window_sync import (
    advance_word,
    as_member,
    as_window,
    find_window,
    spin_for_word,
)
from shmem.native.intrinsics import (
    alloca_words,
    alloca_zeroed,
    as_words,
    atomic_exchange,
    call_pointer,
    free,
    get_runtime,
    make_accessor,
    make_stack_allocator,
    malloc,
    prefetch_for_write,
)
from shmem.native.rma import copy_contiguous
from shmem.native.toolchain import export, external, native

_as_binder = make_accessor(AccessBinder)
_memcmp = external("memcmp", 3, types.int32)

_ACCUMULATE_LOCK = WindowControl.accumulate_lock.offset
_WINDOW, _MODE, _RANK, _TARGET, _OP, _FIRST_BUFFER = range(6)  # of `access_window`'s arguments
_ORIGIN, _RESULT, _COMPARE, _BUFFER_COUNT = range(4)
_REMOTE = _BUFFER_COUNT  # the operands are the buffers, and then the items in the window
_allocate_operands = make_stack_allocator((_REMOTE + 1) * ITEMS_BYTES // WORD)
_LAYOUTS = AccessBinder.origin_layout.offset
# A key has the mode, the operator and the target's datatype, then each buffer's dtype and datatype.
_KEY_LENGTH = 3 + 2 * _BUFFER_COUNT
_ACCUMULATE_STEP = 3 << 9  # a multiple of every size of element that has a compiled reducer


@export
def _unpack_sequence(value: int, items: int) -> int:
    """Store the 1 to 3 items of a list or tuple, or else `value`, and return how many; or 0."""
    is_list = get_type(value) == get_runtime().list
    if not is_list and get_type(value) != get_runtime().tuple:
        as_words(items)[0] = value
        return 1
    count = list_size(value) if is_list else tuple_size(value)
    for index in range(count if count <= 3 else 0):
        as_words(items)[index] = list_item(value, index) if is_list else tuple_item(value, index)
    return count if count <= 3 else 0


@native
def _parse_spec(spec: int, items: int) -> tuple[int, int]:
    """Decode `first`, `[first, count]`, `[first, datatype]` or `[first, count, datatype]`.

    Return the count or -1, and the datatype or 0. The first item is 0 if `spec` has another form.
    """
    length, values = _unpack_sequence(spec, items), as_words(items)
    count = read_index(values[1]) if length > 1 else -1
    if length == 0 or (length == 3 and count < 0):
        values[0] = 0
    has_datatype = length == 3 or (length == 2 and count < 0)
    return count, get_canonical(values[length - 1]) if has_datatype else 0


@export
def _transfer(member_address: int, items: int, local: int, is_put: int) -> int:
    """Copy to or from `items` in a member's memory. Return 0 if the kernel refuses."""
    member, remote, nbytes = (
        as_member(member_address),
        as_items(items).start,
        as_items(items).nbytes,
    )
    if not as_items(items).is_contiguous:
        copy_packed(items, 0, local, nbytes, is_put)
        return 1
    if member.pid == 0:
        copy_contiguous(remote if is_put else local, local if is_put else remote, nbytes)
        return 1
    thread = release_gil() if nbytes > KEEP_GIL_COPY_BYTES else 0
    if is_put:
        is_done = write_cma(member.pid, remote, local, nbytes)
    else:
        is_done = read_cma(member.pid, local, remote, nbytes)
    if thread:
        acquire_gil(thread)
    return is_done


@native
def _accumulate(reducer: int, target: int, origin: int, nbytes: int) -> None:
    """Request each step's lines a step early, since they are likely in their owner's cache."""
    address = alloca_words()
    arguments = as_words(address)
    arguments[1], arguments[2], arguments[3] = 0, 2, 1
    for start in range(0, nbytes, _ACCUMULATE_STEP):
        stop = min(start + _ACCUMULATE_STEP, nbytes)
        for offset in range(stop, min(stop + _ACCUMULATE_STEP, nbytes), CACHE_LINE):
            prefetch_for_write(target + offset)
        arguments[0], arguments[4] = stop - start, origin + start
        arguments[5] = arguments[6] = target + start
        call_pointer(reducer, address)


@native
def _update(target: int, buffers: Any, nbytes: int, mode: int, reducer: int) -> bool:
    """Apply an atomic access to the memory at `target`, and return whether it wrote there."""
    if mode & HAS_COMPARE and _memcmp(target, buffers[_COMPARE], nbytes) != 0:
        reducer = KEEPS
    if mode & HAS_RESULT:
        copy_contiguous(buffers[_RESULT], target, nbytes)
    if reducer == REPLACES:
        copy_contiguous(target, buffers[_ORIGIN], nbytes)
    elif reducer != KEEPS:
        thread = release_gil() if nbytes > KEEP_GIL_COPY_BYTES else 0
        _accumulate(reducer, target, buffers[_ORIGIN], nbytes)
        if thread:
            acquire_gil(thread)
    return reducer != KEEPS


@native
def _run_atomic(
    window: int, member_address: int, items: int, buffers: Any, mode: int, reducer: int
) -> bool:
    member, nbytes = as_member(member_address), as_items(items).nbytes
    overlaps = mode & HAS_RESULT and abs(buffers[_RESULT] - buffers[_ORIGIN]) < nbytes
    if overlaps:
        return False
    while atomic_exchange(member.control + _ACCUMULATE_LOCK, -1):
        if not spin_for_word(member.control + _ACCUMULATE_LOCK, 0):
            return False
    needs_copy = member.pid != 0 or not as_items(items).is_contiguous
    copy = malloc(nbytes) if needs_copy else 0
    is_done = not needs_copy or (copy != 0 and _transfer(member_address, items, copy, 0) != 0)
    if is_done:
        has_changed = _update(copy or as_items(items).start, buffers, nbytes, mode, reducer)
        if copy and has_changed:
            is_done = _transfer(member_address, items, copy, 1) != 0
    if copy:
        free(copy)
    advance_word(window, member.control, _ACCUMULATE_LOCK)
    return bool(is_done)


@native
def _run_access(window: int, member_address: int, operands: int, mode: int, reducer: int) -> bool:
    """Pass each buffer that is not contiguous through a packed copy, unless the target is one."""
    items, is_put = operands + _REMOTE * ITEMS_BYTES, mode & HAS_ORIGIN
    remote, index = as_items(items), _ORIGIN if is_put else _RESULT
    local, nbytes = operands + index * ITEMS_BYTES, remote.nbytes
    buffer, is_direct = as_items(local), as_member(member_address).pid == 0 and not mode & IS_ATOMIC
    if buffer.start < remote.stop and remote.start < buffer.stop:
        buffer.is_contiguous &= remote.is_contiguous  # a strided copy could overwrite its source
    elif is_direct and remote.is_contiguous and not buffer.is_contiguous:
        copy_packed(local, 0, remote.start, nbytes, not is_put)
        return True

    buffers, copies, is_done = as_words(alloca_zeroed()), as_words(alloca_zeroed()), True
    for position in range(_BUFFER_COUNT):
        address = operands + position * ITEMS_BYTES
        if mode >> position & 1 and not as_items(address).is_contiguous:
            copies[position] = malloc(nbytes)
            is_done &= copies[position] != 0
            if is_done and position != _RESULT:
                copy_packed(address, 0, copies[position], nbytes, 0)
        buffers[position] = copies[position] or as_items(address).start
    if is_done and mode & IS_ATOMIC:
        is_done = _run_atomic(window, member_address, items, buffers, mode, reducer)
    elif is_done:
        is_done = _transfer(member_address, items, buffers[index], is_put) != 0
    if is_done and copies[_RESULT]:
        copy_packed(operands + _RESULT * ITEMS_BYTES, 0, copies[_RESULT], nbytes, 1)
    for position in range(_BUFFER_COUNT):
        if copies[position]:
            free(copies[position])
    return is_done


@native
def _bind_operands(operands: int, binder: int, mode: int, member: Any, displacement: int) -> bool:
    """Complete the `operands`, of which `start` and `stop` bound the memory. Return their validity.

    All must have one size. The count of the window's items defaults to that of the first buffer.
    """
    remote, nbytes = as_items(operands + _REMOTE * ITEMS_BYTES), -1
    if not 0 <= displacement <= member.nbytes // member.unit:
        return False
    remote.start, remote.stop = member.address, member.address + member.nbytes
    remote.origin = member.address + displacement * member.unit
    for index in range(_REMOTE + 1):
        if index == _REMOTE or mode >> index & 1:
            items = as_items(operands + index * ITEMS_BYTES)
            start, stop = items.start, items.stop
            items.layout = as_words(binder + _LAYOUTS)[index]
            if not locate_items(
                operands + index * ITEMS_BYTES, items.origin, items.count, stop - start
            ):
                return False
            if items.start < start or items.stop > stop or 0 <= nbytes != items.nbytes:
                return False
            nbytes, remote.count = items.nbytes, items.count if remote.count < 0 else remote.count
    return bool(remote.is_contiguous or member.pid == 0)


@native
def _access(window: int, arguments: Any, views: Any) -> int:
    """Run `access_window`. `views` receives new references to the views of foreign buffers."""
    runtime, mode = get_runtime(), read_index(arguments[_MODE])
    key_address, parts, operands = alloca_zeroed(), alloca_words(), _allocate_operands()
    key = as_words(key_address)
    for index in range(_BUFFER_COUNT):
        if not mode >> index & 1:
            continue
        items = as_items(operands + index * ITEMS_BYTES)
        items.count, datatype = _parse_spec(arguments[_FIRST_BUFFER + index], parts)
        array = as_words(parts)[0]
        if array and get_type(array) != runtime.ndarray and as_window(window).foreign_types:
            array = views[index] = view_operand(as_window(window).foreign_types, array, 1, 1)
            if array == 0:
                return 0
        flags = C_CONTIGUOUS | (WRITEABLE if index == _RESULT else 0)
        size = get_valid_size(array, flags) if array else -1
        if size < 0:
            return fall_back()
        fields = as_array(array)
        items.origin = items.start = fields.data
        items.stop = fields.data + size * as_dtype(fields.dtype).itemsize
        key[3 + 2 * index], key[4 + 2 * index] = fields.dtype, datatype
    remote, displacement = as_items(operands + _REMOTE * ITEMS_BYTES), 0
    remote.count = 1 if mode & IS_SINGLE else -1
    if arguments[_TARGET] != runtime.none:
        count, key[2] = _parse_spec(arguments[_TARGET], parts)
        is_valid = as_words(parts)[0] != 0 and (count >= 0 or key[2] == 0)
        displacement = read_index(as_words(parts)[0]) if is_valid else -1
        remote.count = 1 if mode & IS_SINGLE else count
    key[0], key[1] = 2 * mode + 1, arguments[_OP]  # the first word is odd, unlike any address
    slot = as_slot(find_slot(key_address, _KEY_LENGTH))
    binder = slot.binder
    if binder == 0:
        return int(make_bytes(key_address, WORD * _KEY_LENGTH))

    member_address = window + STATE_BYTES + read_index(arguments[_RANK]) * MEMBER_BYTES
    if not _bind_operands(operands, binder, mode, as_member(member_address), displacement):
        return fall_back()
    entry = new_reference(slot.program)  # which has the layouts: another thread may clear the table
    is_done = _run_access(window, member_address, operands, mode, _as_binder(binder).reducer)
    decref(entry)
    runtime.rma_hits += is_done
    return int(new_reference(runtime.true if is_done else runtime.none))


@export
def access_window(self: int, argument_address: int, n_arguments: int) -> int:
    """access_window(record, mode, rank, target, op, origin[, result[, compare]]) -> True

    The buffers and `target` have mpi4py's forms. A miss in the call table returns its key.
    """
    arguments, views = as_words(argument_address), as_words(alloca_words())
    window = find_window(arguments[_WINDOW], read_index(arguments[_RANK]))
    if window == 0:
        return fall_back()
    views[_ORIGIN] = views[_RESULT] = views[_COMPARE] = 0
    result = _access(window, arguments, views)
    for index in range(_BUFFER_COUNT):
        if views[index]:
            decref(views[index])
    return result
