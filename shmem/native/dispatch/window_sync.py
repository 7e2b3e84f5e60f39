"""The fast paths of a window's locks and epochs. `rma.window` continues waits that last long."""

from typing import Any

from shmem.abi.rma import Comparison, WaitMode
from shmem.abi.window import (
    COMPLETIONS,
    MEMBER_BYTES,
    PEER_COUNTER_BYTES,
    POSTS,
    STATE_BYTES,
    LockType,
    SyncOpcode,
    WindowControl,
    WindowMember,
    WindowState,
)
from shmem.native.cpython import (
    as_array,
    fall_back,
    from_word,
    new_reference,
    tuple_item,
    tuple_size,
)
from shmem.native.dispatch.arguments import is_fast_path_blocked, read_index
from shmem.native.dispatch.rma import spin_for_condition
from shmem.native.intrinsics import (
    alloca_words,
    alloca_zeroed,
    as_words,
    atomic_add,
    full_fence,
    get_runtime,
    load_acquire,
    make_accessor,
)
from shmem.native.rma import as_condition, wake_pe
from shmem.native.toolchain import export, native

as_window, as_member = make_accessor(WindowState), make_accessor(WindowMember)

_NEXT_TICKET = WindowControl.next_ticket.offset
_READ_TURN, _WRITE_TURN = WindowControl.read_turn.offset, WindowControl.write_turn.offset
_FENCE_COUNT, _WAITER_COUNT = WindowControl.fence_count.offset, WindowControl.waiter_count.offset
_EXCLUSIVE, _SHARED = LockType.EXCLUSIVE.value, LockType.SHARED.value
# The results of a call other than a ticket or count that Python must wait for.
_DONE, _FALLBACK = -1, -2


@native
def get_member(window: int, rank: int) -> Any:
    return as_member(window + STATE_BYTES + rank * MEMBER_BYTES)


@native
def find_window(record: int, rank: int) -> int:
    """Return the address of the WindowState in the array `record` if it has `rank`, or else 0."""
    runtime = get_runtime()
    if record == runtime.none or is_fast_path_blocked(True):
        return 0
    state = as_window(as_array(record).data)
    is_valid = (state.segment_start == runtime.segment_start) & (0 <= rank < state.size)
    return int(as_array(record).data) if is_valid else 0


@export
def _wake_members(window: int) -> int:
    for rank in range(as_window(window).size):
        wake_pe(get_member(window, rank).pe)
    return 0


@native
def advance_word(window: int, control: int, offset: int) -> None:
    atomic_add(control + offset, 1)
    if load_acquire(control + _WAITER_COUNT):
        _wake_members(window)


@export
def _spin_briefly(address: int, value: int) -> int:
    record, values = alloca_zeroed(), alloca_words()
    condition, as_words(values)[0] = as_condition(record), value
    condition.mode, condition.comparison = WaitMode.ONE.value, Comparison.GE.value
    condition.dtype, condition.count = get_runtime().int64_dtype, 1
    condition.elements, condition.values = address, values
    return spin_for_condition(record)


@native
def spin_for_word(address: int, value: int) -> bool:
    """Return whether the word at `address` reaches `value` before a wait would sleep."""
    return bool(load_acquire(address) >= value or _spin_briefly(address, value))


@export
def _lock(window: int, rank: int, lock_type: int) -> int:
    member = get_member(window, rank)
    if member.lock_type or not _EXCLUSIVE <= lock_type <= _SHARED:
        return _FALLBACK
    member.lock_type, ticket = lock_type, atomic_add(member.control + _NEXT_TICKET, 1)
    turn = member.control + (_READ_TURN if lock_type == _SHARED else _WRITE_TURN)
    if not spin_for_word(turn, ticket):
        return ticket
    if lock_type == _SHARED:
        advance_word(window, member.control, _READ_TURN)
    return _DONE


@export
def _unlock(window: int, rank: int) -> int:
    member = get_member(window, rank)
    if not _EXCLUSIVE <= member.lock_type <= _SHARED:
        return _FALLBACK
    if member.lock_type == _EXCLUSIVE:
        atomic_add(member.control + _READ_TURN, 1)
    member.lock_type = LockType.NONE.value
    advance_word(window, member.control, _WRITE_TURN)
    return _DONE


@native
def _lock_or_unlock_all(window: int, locks: bool) -> int:
    size, result = as_window(window).size, _DONE
    for rank in range(size):
        if get_member(window, rank).lock_type != (LockType.NONE.value if locks else _SHARED):
            return _FALLBACK
    for rank in range(size):
        if result == _DONE:
            result = _lock(window, rank, _SHARED) if locks else _unlock(window, rank)
    return result


@native
def _fence(window: int) -> int:
    control = get_member(window, as_window(window).rank).control
    count = load_acquire(control + _FENCE_COUNT) + 1
    advance_word(window, control, _FENCE_COUNT)
    for rank in range(as_window(window).size):
        if not spin_for_word(get_member(window, rank).control + _FENCE_COUNT, count):
            return int(count)
    return _DONE


@export
def _await_counters(window: int, offset: int) -> int:
    """Spin until this PE's counter of posts or completions is as expected for every member."""
    counters = get_member(window, as_window(window).rank).control + offset
    for rank in range(as_window(window).size):
        member = get_member(window, rank)
        expected = member.expected_posts if offset == POSTS else member.expected_completions
        if not spin_for_word(counters + rank * PEER_COUNTER_BYTES, expected):
            return 0
    return _DONE


@native
def _open_epoch(window: int, ranks: int, is_post: bool) -> int:
    state = as_window(window)
    if ranks == get_runtime().none or (state.is_exposing if is_post else state.is_accessing):
        return _FALLBACK
    for index in range(tuple_size(ranks)):
        member = get_member(window, read_index(tuple_item(ranks, index)))
        if is_post:
            member.expected_completions += 1
            advance_word(window, member.control, POSTS + state.rank * PEER_COUNTER_BYTES)
        else:
            member.expected_posts, member.is_target = member.expected_posts + 1, 1
    state.is_exposing |= is_post
    state.is_accessing |= not is_post
    return _DONE if is_post else _await_counters(window, POSTS)


@native
def _close_epoch(window: int, is_wait: bool) -> int:
    state = as_window(window)
    if is_wait:
        if not state.is_exposing or _await_counters(window, COMPLETIONS) != _DONE:
            return _FALLBACK
        state.is_exposing = 0
        return _DONE
    if not state.is_accessing:
        return _FALLBACK
    for rank in range(state.size):
        member = get_member(window, rank)
        if member.is_target:
            advance_word(window, member.control, COMPLETIONS + state.rank * PEER_COUNTER_BYTES)
        member.is_target = 0
    state.is_accessing = 0
    return _DONE


@export
def synchronize_window(self: int, argument_address: int, n_arguments: int) -> int:
    """synchronize_window(record, SyncOpcode, rank[, LockType or tuple of valid ranks]) -> True

    A wait that would have to sleep returns its ticket, its fence count, or 0 for START.
    """
    arguments = as_words(argument_address)
    opcode, rank = read_index(arguments[1]), read_index(arguments[2])
    window, result = find_window(arguments[0], rank), _DONE
    if window == 0:
        return fall_back()
    if opcode == SyncOpcode.FLUSH.value:
        full_fence()
    elif opcode == SyncOpcode.FENCE.value:
        result = _fence(window)
    elif opcode == SyncOpcode.LOCK.value:
        result = _lock(window, rank, read_index(arguments[3]))
    elif opcode == SyncOpcode.UNLOCK.value:
        result = _unlock(window, rank)
    elif opcode <= SyncOpcode.UNLOCK_ALL.value:
        result = _lock_or_unlock_all(window, opcode == SyncOpcode.LOCK_ALL.value)
    elif opcode <= SyncOpcode.START.value:
        result = _open_epoch(window, arguments[3], opcode == SyncOpcode.POST.value)
    else:
        result = _close_epoch(window, opcode == SyncOpcode.WAIT.value)
    if result == _FALLBACK:
        return fall_back()
    return new_reference(get_runtime().true) if result == _DONE else from_word(result)
