"""The clock readings behind the profiler."""

from typing import Any

from numba import types

from shmem.abi.executor import Counters, FrameStart, ProfilerState
from shmem.abi.trace import EVENT_BYTES, MAX_EVENTS, WAITING, TraceEvent
from shmem.native.intrinsics import as_words, atomic_add, make_accessor, read_clock, store_release
from shmem.native.toolchain import export, external, native

# A thread's value under the key is its total time spent waiting.
_get_thread_value = external("pthread_getspecific", 1)
_set_thread_value = external("pthread_setspecific", 2, types.int32)
_get_thread_id = external("pthread_self", 0)

_as_state = make_accessor(ProfilerState)
_as_start = make_accessor(FrameStart)
_as_event = make_accessor(TraceEvent)
_END = TraceEvent.end.offset
_TICKS, _COUNT, _WAITED = Counters.ticks.offset, Counters.count.offset, Counters.waited.offset
# Shorter waits count, but would only bloat a trace.
_MIN_TRACED_WAIT_NS = 1000


@native
def _record_event(state: Any, frame: int, start: int, end: int) -> None:
    if state.trace:
        index = atomic_add(state.trace, 1)
        if index < MAX_EVENTS:
            address = state.trace + (1 + index) * EVENT_BYTES
            event = _as_event(address)
            event.frame, event.thread, event.start = frame, _get_thread_id(), start
            store_release(address + _END, end)


@export
def observe_wait(arguments: int) -> int:
    """(state, start time of the wait)"""
    state, start, end = _as_state(as_words(arguments)[0]), as_words(arguments)[1], read_clock()
    _set_thread_value(state.thread_key, _get_thread_value(state.thread_key) + end - start)
    if end - start >= _MIN_TRACED_WAIT_NS:
        _record_event(state, WAITING, start, end)
    return 0


@export
def enter_frame(arguments: int) -> int:
    """For CALL: (state, FrameStart)"""
    start = _as_start(as_words(arguments)[1])
    start.waited = _get_thread_value(_as_state(as_words(arguments)[0]).thread_key)
    start.time = read_clock()
    return 0


@export
def exit_frame(arguments: int) -> int:
    """For CALL: (state, FrameStart, Counters, the frame in the trace)"""
    end = read_clock()
    values = as_words(arguments)
    state, start, counters = _as_state(values[0]), _as_start(values[1]), values[2]
    atomic_add(counters + _TICKS, end - start.time)
    atomic_add(counters + _COUNT, 1)
    atomic_add(counters + _WAITED, _get_thread_value(state.thread_key) - start.waited)
    _record_event(state, values[3], start.time, end)
    return 0
