"""Hooks for uncaught exceptions and for exit, in a program or a `multiprocessing` child."""

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any
lazy from multiprocessing.util import Finalize

from shmem.system.failure_report import replace_default_excepthook
from shmem.system.user_frames import hide_internal_frames

OnError = Callable[[BaseException], None]
OnExit = Callable[[], int | None]  # returns the exit status, if it has overridden that


def install_excepthook(on_error: OnError) -> None:
    replace_default_excepthook()
    previous_hook = sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, _: Any) -> None:
        if not hasattr(sys, "ps1"):  # an interactive interpreter continues
            hide_internal_frames(error)
            on_error(error)
        previous_hook(kind, error, error.__traceback__)

    sys.excepthook = on_uncaught


class _FinalExitHandler:
    """Calls `on_exit` after all `atexit` handlers, which may still use the job.

    `atexit` runs earlier registrations later, and cannot register a handler to run last. But it
    releases its handlers only after it has called all of them, and that runs `__del__`.
    """

    def __init__(self, on_exiting: OnExit, on_exit: OnExit) -> None:
        self._on_exiting, self._on_exit = on_exiting, on_exit
        self._status: int | None = None
        self._pid = os.getpid()
        # `atexit` releases, but never calls, a handler that is registered during the exit.
        self._is_exiting = not threading.main_thread().is_alive()

    def __call__(self) -> None:
        self._is_exiting = True
        if self._pid == os.getpid():
            self._status = self._on_exiting()

    def __del__(self) -> None:
        # If an exit handler is the first to import `threading`, the main thread still looks alive.
        # The interpreter itself then releases this object, so there is no calling frame.
        is_exiting = self._is_exiting or sys._getframe().f_back is None
        if not is_exiting or self._pid != os.getpid():
            return
        status = self._on_exit() or self._status
        # A forked child ends with `os._exit`, which ignores an overridden status.
        is_child = multiprocessing.parent_process() is not None
        if status and is_child and multiprocessing.get_start_method() != "spawn":
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(status)


def register_exit_handler(on_error: OnError, on_exiting: OnExit, on_exit: OnExit) -> None:
    """Register the hooks. Call this in each process: `multiprocessing` drops inherited handlers.

    `on_exiting` runs as an ordinary `atexit` handler, and `on_exit` after the last one.
    """
    atexit.register(_FinalExitHandler(on_exiting, on_exit))
    if multiprocessing.parent_process():
        _hook_target_errors(on_error)


def call_before_joining_children(on_exit: OnExit) -> None:
    """Run `on_exit` before the exit handler in which `multiprocessing` joins its children."""
    Finalize(None, on_exit, exitpriority=0)


def _hook_target_errors(on_error: OnError) -> None:
    """Call `on_error` for an exception in a target, which `multiprocessing` only prints."""
    print_exc = traceback.print_exc

    def fail_and_print(*arguments: Any, **options: Any) -> None:
        error = sys.exception()
        if error and sys._getframe(1).f_code.co_qualname == "BaseProcess._bootstrap":
            on_error(error)
        print_exc(*arguments, **options)

    traceback.print_exc = fail_and_print
