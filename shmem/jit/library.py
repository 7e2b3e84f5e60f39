"""The compiled core, as Python builtins and as addresses for programs to call."""

import ctypes
import importlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from shmem.abi.object_layouts import check_object_layouts
from shmem.abi.rma import ABSENT
from shmem.abi.state import STATE_SYMBOL, process
from shmem.native.numba_settings import isolate_compiler
from shmem.system.interrupts import defer_signals

_METH_FASTCALL = 0x80
_PREFIX = "shmem_"
# Large functions of the core, which other libraries call so that they are compiled once.
_SHARED_EXPORTS = (
    "execute_program",
    "run_program",
    "finish_run",
    "copy_bytes",
    "copy_for_peer",
    "back_off",
    "read_counts",
)
# LLVM's standard pipeline takes four times as long. It can do little more for this code, in which
# any store may alias any load.
LLVM_PASSES = (
    *("sroa", "simplify_cfg", "always_inliner", "global_dead_code_eliminate"),
    *("sroa", "instruction_combine", "simplify_cfg", "jump_threading", "new_gvn"),
    "sroa",  # only now is the counter of a `range`, which Numba keeps behind a pointer, promoted
    *("loop_rotate", "loop_unroll", "instruction_combine", "simplify_cfg"),
)

_PYTHON_OBJECTS = frozendict(
    {"none": None, "true": True, "false": False, "ellipsis": ..., "absent": ABSENT}
    | {"int64_dtype": np.dtype(np.int64), "copy": np.ndarray.copy}
    | {each.__name__: each for each in (int, float, str, bytes, list, tuple, dict)}
    | {each.__name__: each for each in (np.ndarray, np.int32, np.int64, np.uint64, np.float64)},
    # All in C. Compiled code ignores its errors, and in a Python function one could be a Ctrl-C.
    empty_like=partial(inspect.unwrap(np.empty_like), order="C"),
)
for _name, _value in _PYTHON_OBJECTS.items():
    setattr(process, _name, id(_value))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_new_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyDescr_NewMethod", ctypes.pythonapi)
)


class Library:
    """The compiled `exports` of some `modules` of `shmem.native`.

    A subclass exports its annotated attributes too: an `int` as an address, others as builtins.
    """

    def __init__(self, name: str, modules: Sequence[str], exports: Sequence[str] = ()) -> None:
        with defer_signals():
            from shmem.jit import loader

        attributes = inspect.get_annotations(type(self))
        symbols = [_PREFIX + export for export in (*exports, *attributes)]
        shared = {_PREFIX + export for export in _SHARED_EXPORTS}.difference(symbols)

        def build() -> Any:
            with isolate_compiler():
                from shmem.native.toolchain import build_module

                for module in modules:
                    importlib.import_module(f"shmem.native.{module}")
            return build_module(symbols, shared)

        code = loader.get_object(name, symbols, build, LLVM_PASSES)
        imports = {symbol: get_core()._addresses[symbol] for symbol in shared}
        imports[STATE_SYMBOL] = ctypes.addressof(process)
        self._addresses: dict[str, int] = loader.link_object(code, symbols, imports)
        for export, annotation in attributes.items():
            setattr(self, export, (self.address if annotation is int else self.get_builtin)(export))

    def address(self, export: str) -> int:
        return self._addresses[_PREFIX + export]

    def get_builtin(self, export: str) -> Callable[..., Any]:
        """Return `export` as a Python function. It checks no arguments, so it is never public."""
        return _new_builtin(self._define(export), None, None)

    def get_method(self, export: str, cls: type) -> Callable[..., Any]:
        """Return `export` as a method of `cls`, which gets the instance as `self`."""
        return _new_method(cls, self._define(export))

    def _define(self, export: str) -> int:
        definition = _MethodDef(export.encode(), self.address(export), _METH_FASTCALL)
        # A builtin points into its definition, and may be touched until the interpreter is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
        return ctypes.addressof(definition)


class CoreLibrary(Library):
    """The executor, the fast paths of collectives, and atomics. Every job loads it."""

    run: Callable[..., None]
    resume: Callable[[int], None]
    fill_slot: Callable[[list, bytes, bytes, tuple], None]
    retire_slot: Callable[[list, bytes], None]
    run_cached: Callable[..., bool | None]
    run_unpacked: Callable[..., bool | None]
    start_cached: Callable[..., bool | None]
    run_alltoallv: Callable[..., np.ndarray | None]
    load: Callable[[int], int]
    exchange: Callable[[int, int], int]
    compare_exchange: Callable[[int, int, int], int]
    fetch_add: Callable[[int, int], int]
    signal: Callable[[int, int, int], None]
    call_in_scope: int
    call_frameless: int
    copy_cma: int
    has_reached: int
    add_and_ring: int


@cache
def get_core() -> CoreLibrary:
    check_object_layouts()
    modules = ["dispatch.frameless", "dispatch.variable_count", "cma"]
    core = CoreLibrary("core", modules, _SHARED_EXPORTS)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(core.resume))  # two threads may each load one
    process.resume = id(core.resume)
    return core


# The getters of the libraries that most programs load after the core. `dispatch` adds them.
common_libraries: list[Callable[[], Library]] = []


def load_core(pe: int, n_pes: int) -> CoreLibrary:
    """Return the core. If it is not cached, the PEs divide it and the common libraries."""
    with defer_signals():
        from shmem.jit import loader

    if n_pes > 1 and not (get_core.cache_info().currsize or loader.is_cached("core")):
        getters: list[Callable[[], Library]] = [get_core, *common_libraries]
        for get_library in getters[pe::n_pes]:
            get_library()
    return get_core()
