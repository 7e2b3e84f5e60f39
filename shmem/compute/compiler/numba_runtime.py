"""The part of Numba's runtime that cached kernels may use: C helpers that allocate and raise."""

import ctypes
from collections.abc import Mapping
from functools import cache

import llvmlite.binding as llvm
from numba import _helperlib
from numba.core.environment import Environment, lookup_environment
from numba.core.runtime import _nrt_python

# Code that raises requires an Environment, even if it takes no constant from it.
ENVIRONMENT = "kernel_environment"
_environment = Environment({})
_libm = ctypes.CDLL("libm.so.6")  # also resolves the symbols of libc
# The pthread key under which each thread keeps the address of its kernel's run-time scalars.
SCALARS_KEY = "kernel_scalars_key"
_scalars_key = ctypes.c_uint()
if _error_number := _libm.pthread_key_create(ctypes.byref(_scalars_key), None):
    raise OSError(_error_number, "pthread_key_create failed")
llvm.add_symbol(SCALARS_KEY, ctypes.addressof(_scalars_key))


@cache
def get_runtime_symbols() -> dict[str, int]:
    symbols = {f"numba_{name}": address for name, address in _helperlib.c_helpers.items()}
    for name, address in _nrt_python.c_helpers.items():
        symbols[name if name.startswith("_") else f"NRT_{name}"] = address
    return symbols | {ENVIRONMENT: id(_environment), SCALARS_KEY: ctypes.addressof(_scalars_key)}


def can_link_with(module: llvm.ModuleRef, imports: Mapping[str, int]) -> bool:
    """Return whether any process can link and run `module`, given the symbols in `imports`."""
    for symbol in (*module.functions, *module.global_variables):
        name = symbol.name
        environment = lookup_environment(name)
        if environment is not None and environment.consts:
            return False
        if name.startswith("llvm.powi"):  # becomes a call to the C compiler's runtime
            return False
        if symbol.is_declaration and not (name.startswith("llvm.") or name in imports):
            # Allow only the libraries that every Python process has loaded.
            is_cpython = name.startswith(("Py", "_Py")) and hasattr(ctypes.pythonapi, name)
            if not (is_cpython or hasattr(_libm, name)):
                return False
    return True
