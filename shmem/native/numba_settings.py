"""Isolates compilation from the process's Numba configuration, import mode and signals.

A Numba setting that can change machine code is either overridden here or part of the cache key.
"""

import contextlib
import gc
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from shmem.system.interrupts import defer_signals

# Attributes of `numba.config` that change what code does, with their defaults.
_OVERRIDES = frozendict(
    BOUNDSCHECK=None, DEBUG_JIT=0, DEBUG_NRT=0, DEBUGINFO_DEFAULT=0, DISABLE_JIT=0, JIT_COVERAGE=0
)
_UNKEYED_PREFIXES = tuple(
    f"NUMBA_{name}" for name in (*_OVERRIDES, "CACHE_", "CUDA_", "NUM_THREADS", "THREADING_LAYER")
)
_CONFIG_FILE = Path(".numba_config.yaml")  # Numba reads it from the working directory


def get_settings_suffix() -> str:
    """Return a file name suffix for Numba's configuration, or "" for the default one."""
    names = [name for name in os.environ if name.startswith("NUMBA_")]
    settings = sorted(
        f"{name}={os.environ[name]}" for name in names if not name.startswith(_UNKEYED_PREFIXES)
    )
    with contextlib.suppress(OSError):
        settings.append(_CONFIG_FILE.read_text(errors="replace"))
    return "-" + hashlib.sha256(repr(settings).encode()).hexdigest()[:16] if settings else ""


@contextlib.contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)


@contextlib.contextmanager
def isolate_compiler() -> Iterator[None]:
    """Enclose each import of `shmem.native` and each use of Numba's compiler.

    Ctrl-C is deferred, because an exception inside Numba leaves its registries incomplete.
    Imports are eager, because they register implementations and Numba cannot type a lazy import.
    """
    with defer_signals(), contextlib.ExitStack() as cleanup:
        if sys.get_lazy_imports() == "all":
            cleanup.callback(sys.set_lazy_imports, "all")
            sys.set_lazy_imports("normal")
        if gc.isenabled():  # collections would take a third of the compiler's time
            cleanup.callback(gc.enable)
            gc.disable()
        from numba.core import config
        from numba.core.compiler_lock import global_compiler_lock

        cleanup.enter_context(global_compiler_lock)
        config.reload_config()  # otherwise the compiler's own reload would undo the overrides
        for name, value in _OVERRIDES.items():
            cleanup.enter_context(override_attribute(config, name, value))
        yield
