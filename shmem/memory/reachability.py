"""The search for arrays that user code can reach. NumPy keeps no list of an array's views."""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType

import numpy as np

# Most objects of the process are reachable from these.
_OPAQUE_TYPES = (type, ModuleType, CodeType, FrameType)
# Bounds the duration of the breadth-first search.
_MAX_OBJECTS = 1 << 17


def is_internal(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.startswith("shmem.")


@lru_cache(1024)
def _is_traversed(kind: type) -> bool:
    """Skip shmem's objects too: they hold views that pending operations may be writing."""
    return not issubclass(kind, _OPAQUE_TYPES) and not is_internal(kind.__module__)


def _get_named_globals(code: CodeType, namespace: dict[str, object]) -> list[object]:
    values = [namespace[name] for name in code.co_names if name in namespace]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            values += _get_named_globals(constant, namespace)
    return values


def get_caller_variables() -> list[object]:
    """Return the locals of this thread's frames, and the globals that their code names."""
    values: list[object] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_internal(frame.f_globals.get("__name__")):
            values += frame.f_locals.values()
            values += _get_named_globals(frame.f_code, frame.f_globals)
        frame = frame.f_back
    return values


def find_arrays(roots: Iterable[object]) -> list[np.ndarray]:
    """Return the arrays in `roots` and their containers, attributes, closures and named globals."""
    arrays: list[np.ndarray] = []
    visited: dict[int, object] = {}
    pending = deque(roots)
    for _ in range(_MAX_OBJECTS):
        if not pending:
            break
        value = pending.popleft()
        kind: type = type(value)  # `isinstance` would run a proxy's `__class__`
        if kind in (int, float, str) or id(value) in visited:
            continue
        visited[id(value)] = value
        if type(value) is FunctionType:
            if not is_internal(value.__module__):
                pending += value.__closure__, value.__defaults__
                pending += _get_named_globals(value.__code__, value.__globals__)
        elif not _is_traversed(kind):
            continue
        elif issubclass(kind, np.ndarray):
            arrays.append(value)  # type: ignore[arg-type]
        else:
            pending += gc.get_referents(value)[: _MAX_OBJECTS // 8]
    return arrays
