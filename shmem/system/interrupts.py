"""Deferral of signal handlers during critical sections."""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
# A signal that repeats after this long is handled at once, so Ctrl-C can end a slow compilation.
_MAX_DELAY_SECONDS = 1.0


def get_signal_handlers() -> dict[int, Any]:
    """Return the Python handler of each signal that has one."""
    # The wrappers in `signal` convert each result to an enum, which costs far more than the call.
    return {number: each for number in _SIGNALS if callable(each := _signal.getsignal(number))}


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], None]]:
    """Run Python's signal handlers after the block, or when it calls the yielded function."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    handlers = get_signal_handlers()
    arrival_times: dict[int, float] = {}
    deferring_pid = os.getpid()  # a child that another thread forks never leaves the block

    def defer_signal(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        is_overdue = now - arrival_times.setdefault(number, now) > _MAX_DELAY_SECONDS
        if is_overdue or deferring_pid != os.getpid():
            arrival_times.pop(number, None)
            handlers[number](number, frame)

    def run_handlers() -> None:
        if arrival_times:
            number = next(iter(arrival_times))
            del arrival_times[number]
            try:
                handlers[number](number, sys._getframe())
            finally:
                run_handlers()

    try:
        for number in handlers:
            _signal.signal(number, defer_signal)
        yield run_handlers
    finally:
        deferring_pid = 0  # in case a restored handler raises before the others are restored
        try:
            for number, handler in handlers.items():
                if _signal.getsignal(number) is defer_signal:  # a handler may have replaced itself
                    _signal.signal(number, handler)
        finally:
            run_handlers()
