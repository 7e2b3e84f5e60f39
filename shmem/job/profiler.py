"""The profiler's counters. A frame is a named region of work; a tick is a nanosecond."""

import ctypes
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from shmem.abi.executor import Counters, FrameStart, ProfilerState
from shmem.abi.trace import TraceWriter
from shmem.jit.library import Library

# Beyond this count, new operations share one frame per kind of call.
MAX_FRAMES = 4096

# Holds the GIL, so that no other thread runs between the clock reading and the timed work.
_Function = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


@cache
def _get_library() -> Library:
    return Library("profiling", ["profiling"], ["observe_wait", "enter_frame", "exit_frame"])


@cache
def _get_thread_key() -> int:
    key = ctypes.c_uint()
    if ctypes.pythonapi.pthread_key_create(ctypes.byref(key), None):
        raise MemoryError("no thread-local storage is left for the profiler")
    return key.value


@dataclass
class ProfiledFrame:
    number: int
    name: str
    trace_id: int
    counters: dict[int, Counters] = field(default_factory=dict)  # by block


class TimedRegion:
    """Times the executions of one block of a frame, from Python or from a program."""

    def __init__(self, state: ProfilerState, frame: ProfiledFrame, block: int) -> None:
        self.enter_function = _get_library().address("enter_frame")
        self.exit_function = _get_library().address("exit_frame")
        self._records = state, FrameStart(), frame.counters.setdefault(block, Counters())
        self.arguments = (*map(ctypes.addressof, self._records), frame.trace_id)
        self._words = (ctypes.c_int64 * len(self.arguments))(*self.arguments)
        self._enter, self._exit = _Function(self.enter_function), _Function(self.exit_function)

    def __enter__(self) -> None:
        self._enter(self._words)

    def __exit__(self, *details: object) -> None:
        self._exit(self._words)


class Profiler:
    def __init__(self, pe: int, trace_buffer: Path | None) -> None:
        self._lock = threading.Lock()
        self.frames: dict[str, ProfiledFrame] = {}
        self._trace = TraceWriter(trace_buffer, pe) if trace_buffer else None
        self._state = ProfilerState(
            observe_wait=_get_library().address("observe_wait"),
            thread_key=_get_thread_key(),
            trace=self._trace.address if self._trace else 0,
        )
        self.address = ctypes.addressof(self._state)

    def frame(self, name: str) -> ProfiledFrame:
        with self._lock:
            if name not in self.frames and len(self.frames) >= MAX_FRAMES:
                name = name.partition("(")[0]
            if name not in self.frames:
                trace_id = self._trace.add_frame(name) if self._trace else 0
                self.frames[name] = ProfiledFrame(len(self.frames), name, trace_id)
            return self.frames[name]

    def span(self, name: str, block: int = 0) -> TimedRegion:
        return TimedRegion(self._state, self.frame(name), block)
