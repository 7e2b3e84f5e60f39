"""A snapshot of what a kernel's code depends on: its bytecode, and the objects that it names.

Numba freezes those values into the code. So they are part of its cache key, code is compiled from
the snapshot only, and a call that finds a variable rebound takes a new snapshot.
An external helper cannot be compiled again, so a kernel is refused if its variables have changed.
"""

import builtins
import copy
import dis
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any, NoReturn, Self

import numpy as np

from shmem.compute import external_helpers, frozen_arrays
from shmem.compute.external_helpers import ExternalHelper, is_library
from shmem.compute.runtime_scalars import RuntimeScalar, describe_types, pack_numbers, record_value
from shmem.native.numba_settings import get_settings_suffix
from shmem.scheduling.write_protection import is_write_protected

# The libraries whose results can differ between calls or between PEs.
_STATEFUL = ("numba", "numpy.random", "shmem")
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
UNBOUND = sentinel("UNBOUND")
# A variable is (dict, name), (cell, CELL), (function, CODE) or (function, DEFAULTS).
# The value of the variable (array, bytes) is whether the array holds those bytes.
CELL, CODE, DEFAULTS = None, True, False
type Variable = tuple[Any, str | bytes | bool | None]
# The snapshot of each external helper from which Numba compiled it, as far as is known.
_external_snapshots: dict[FunctionType, KernelDependencies] = {}


@dataclass(eq=False)
class FunctionSnapshot:
    original: Any  # the function, or the dispatcher or kernel that wraps it
    function: FunctionType
    code: CodeType
    variables: dict[str, Any] = field(default_factory=dict)  # globals and closure variables
    defaults: tuple[Any, ...] = ()


@dataclass(eq=False)
class ModuleSnapshot:
    name: str
    attributes: dict[str, Any] = field(default_factory=dict)


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


@lru_cache(1024)
def _find_names(code: CodeType, *opnames: str) -> list[str]:
    instructions = chain.from_iterable(map(dis.get_instructions, _iterate_code_objects(code)))
    names = (each.argval for each in instructions if each.opname in opnames)
    return sorted({name for name in names if isinstance(name, str)})


def _get_helper_function(value: Any) -> FunctionType | None:
    """Return the Python function to compile along with a kernel that refers to `value`, if any."""
    if type(value).__name__ == "CPUDispatcher" or isinstance(value, FunctionType):
        value = getattr(value, "py_func", value)
    return value if isinstance(value, FunctionType) and not is_library(value.__module__) else None


def _describe_code(code: CodeType) -> object:
    constants = [_describe_code(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, code.co_argcount, constants, names


def _read_variable(owner: Any, name: str | bytes | bool | None) -> Any:
    if isinstance(name, str):
        return owner.get(name, UNBOUND)
    if isinstance(name, bytes):
        return owner.tobytes() == name
    if name is not CELL:
        return owner.__code__ if name is CODE else owner.__defaults__
    try:
        return owner.cell_contents
    except ValueError:
        return UNBOUND


def _list_variables(function: FunctionType, code: CodeType) -> dict[str, Variable]:
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return {name: (function.__globals__, name) for name in _find_names(code, "LOAD_GLOBAL")} | {
        f"nonlocal {name}": (cell, CELL) for name, cell in cells
    }


def _check_unchanged(function: FunctionType, name: str, compiled: Any, current: Any) -> None:
    """Raise unless `current` gives the same code as `compiled`, the variable's earlier value."""
    if compiled is current or (compiled is UNBOUND and not hasattr(builtins, name)):
        return
    if type(compiled) is type(current):
        if isinstance(current, tuple) and len(compiled) == len(current):
            for pair in zip(compiled, current, strict=True):
                _check_unchanged(function, name, *pair)
            return
        if isinstance(current, (*_CONSTANTS, np.number)) and repr(compiled) == repr(current):
            return
    _raise_stale(function, repr(name.removeprefix("nonlocal ")))


def _raise_stale(function: FunctionType, variable: str) -> NoReturn:
    raise TypeError(
        f"{variable} was rebound or changed after Numba compiled {function.__qualname__}, so a "
        "kernel would use its old value. Pass it as an argument, or define that helper again."
    )


def is_mutable_array(value: object) -> bool:
    if isinstance(value, np.void):  # a record, which may be a view of an array
        return value.flags.writeable or is_mutable_array(value.base)
    return isinstance(value, np.ndarray) and (value.flags.writeable or value.base is not None)


def rebuild_tuple(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(original), items)


class KernelDependencies:
    def __init__(self, function: FunctionType, is_external: bool = False) -> None:
        self._is_external = is_external
        self._external_helpers: list[ExternalHelper] = []
        self.name = function.__name__
        self.is_builtin = (function.__module__ or "").startswith("shmem.kernels")
        self._bindings: list[tuple[Variable, object, str]] = []  # with the value and a label
        self._absent_attributes: list[Variable] = []  # code that compiles does not use these
        self._helpers: dict[int, FunctionSnapshot] = {}
        self._scalar_bytes = b""
        self._description: list[object] = [np.__version__, get_settings_suffix()]
        self._has_state = False
        self.is_portable = True  # whether another process can identify every dependency
        self.inlines_scalars = False
        self.root = FunctionSnapshot(function, function, function.__code__)
        self._capture_function(self.root)
        if not is_external:
            self._watch_external_helpers()
        elif function.__defaults__:
            self._watch(function, DEFAULTS, "__defaults__")
        self.digest = hashlib.sha256(repr(self._description).encode()).hexdigest()
        del self._description
        self.watched = tuple(part for variable, *_ in self._bindings for part in variable)
        self.is_self_contained = all(value is UNBOUND for _, value, _ in self._bindings)
        # The buffer of run-time scalars, as an array without dimensions.
        self.scalars = np.array(np.void(self._scalar_bytes)) if self._scalar_bytes else None

    @property
    def is_pure(self) -> bool:
        """Whether the digest, `scalars` and the arguments determine the result on every PE."""
        return self.is_portable and not self._has_state

    def is_stale(self) -> bool:
        absent = ((variable, UNBOUND, "") for variable in self._absent_attributes)
        bindings = chain(self._bindings, absent)
        return any(_read_variable(*variable) is not value for variable, value, _ in bindings)

    def inline_scalars(self) -> Self:
        """Return a snapshot whose run-time scalars are compiled as constants."""
        inlined = copy.copy(self)
        inlined.inlines_scalars = True
        inlined.digest = hashlib.sha256(self.digest.encode() + self._scalar_bytes).hexdigest()
        return inlined

    def _watch(self, owner: Any, name: str | bytes | bool | None, label: str) -> Any:
        value = _read_variable(owner, name)
        if isinstance(value, LazyImportType):
            owner[name] = value = value.resolve()
        if value is not UNBOUND or not self.is_builtin:  # shmem never shadows a builtin
            self._bindings.append(((owner, name), value, label))
        return value

    def _watch_contents(self, array: Any) -> None:
        if (view := frozen_arrays.view_copied_bytes(array)) is not None:
            self._watch(view, view.tobytes(), self._bindings[-1][2])  # the variable that holds it

    def _watch_external_helpers(self) -> None:
        """Watch their variables, and raise if one has changed since Numba compiled it."""
        visited = set()
        for function, results in self._external_helpers:  # which grows
            for result in results or ():  # it may have been compiled before any kernel used it
                for array in frozen_arrays.iterate_changed_arrays(result.library):
                    _raise_stale(function, f"a {array.dtype} array of shape {array.shape}")
                for owner, name, value in external_helpers.iterate_compiled_constants(result):
                    variables = _list_variables(owner, owner.__code__)
                    variable = variables.get(name) or variables.get(f"nonlocal {name}")
                    if variable and (current := _read_variable(*variable)) is not UNBOUND:
                        _check_unchanged(function, name, value, current)
            if function in visited:
                continue
            visited.add(function)
            self._describe_by_identity(function)  # overloaded stubs may have equal bytecode
            snapshot = KernelDependencies(function, is_external=True)
            self._bindings += snapshot._bindings
            self._external_helpers += snapshot._external_helpers
            if results == [] or function not in _external_snapshots:  # []: not compiled yet
                _external_snapshots[function] = snapshot
            for variable, value, label in _external_snapshots[function]._bindings:
                _check_unchanged(function, label, value, _read_variable(*variable))

    def _capture_function(self, snapshot: FunctionSnapshot) -> None:
        function, code = snapshot.function, snapshot.code
        self._description.append(_describe_code(code))
        self._has_state |= "random" in _find_names(code, "LOAD_GLOBAL", "LOAD_ATTR")
        for name in () if self.is_builtin else _find_names(code, "LOAD_ATTR"):
            self._external_helpers += external_helpers.find_overloads(name)
        for name, variable in _list_variables(function, code).items():
            snapshot.variables[name] = self._capture_variable(name, variable, code)

    def _capture_variable(
        self, name: str, variable: Variable, code: CodeType, parents: tuple[ModuleType, ...] = ()
    ) -> Any:
        value = self._watch(*variable, name)
        self._description.append(name)
        # By source location, so that the closures of one definition share a history.
        location = code.co_filename, code.co_firstlineno, code.co_qualname, name
        if self.is_builtin or self._is_external or not record_value(location, value):
            return self._capture(value, code, parents)
        scalar = RuntimeScalar(value, len(self._scalar_bytes))
        self._scalar_bytes += pack_numbers(value)
        self._description.append(("run-time scalar", describe_types(value)))
        return scalar

    def _capture(self, value: Any, code: CodeType, parents: tuple[ModuleType, ...] = ()) -> Any:
        """Describe `value`, which `code` reaches through the modules `parents`, and snapshot it."""
        if not self.is_builtin:
            self._external_helpers += external_helpers.find_external_helpers(value)
        if function := _get_helper_function(value):
            return self._capture_helper(value, function)
        if isinstance(value, tuple):
            self._description.append((len(value), getattr(value, "_fields", None)))
            if type(value) is not tuple:
                self._describe_by_identity(type(value))
            return rebuild_tuple(value, [self._capture(item, code, parents) for item in value])
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            return self._capture_module(value, code, parents)
        is_protected = isinstance(value, np.ndarray) and is_write_protected(value)
        if self._is_external and (is_protected or is_mutable_array(value)):
            self._watch_contents(value)
        if is_protected:
            value = np.empty(0)  # read-only during a capture only, so it counts as mutable
        self._describe_value(value)
        return value

    def _capture_helper(self, value: Any, function: FunctionType) -> FunctionSnapshot:
        if id(value) in self._helpers:
            self._description.append(("helper", list(self._helpers).index(id(value))))
            return self._helpers[id(value)]
        snapshot = FunctionSnapshot(value, function, function.__code__)
        if not self.is_builtin:
            self._watch(function, CODE, f"{function.__name__}.__code__")
        self._helpers[id(value)] = snapshot
        if self._is_external and hasattr(value, "overloads"):  # this dispatcher is not cloned
            self._external_helpers.append((function, list(value.overloads.values())))
        self._description.append(sorted(getattr(value, "targetoptions", {}).items()))
        if getattr(value, "locals", None) or not getattr(value, "_can_compile", True):
            self._describe_by_identity(value)  # it declares Numba types
        if function.__defaults__:
            defaults = self._watch(function, DEFAULTS, f"{function.__name__}.__defaults__")
            snapshot.defaults = self._capture(defaults, snapshot.code)
        self._capture_function(snapshot)
        return snapshot

    def _capture_module(
        self, module: ModuleType, code: CodeType, parents: tuple[ModuleType, ...]
    ) -> ModuleSnapshot:
        """Include each attribute whose name `code` uses on any object."""
        snapshot = ModuleSnapshot(module.__name__)
        names = [] if module in parents else _find_names(code, "LOAD_ATTR", "LOAD_CONST")
        for name in names:
            # `hasattr` lets a package import a submodule on demand.
            if hasattr(module, name) and name in vars(module):
                snapshot.attributes[name] = self._capture_variable(
                    f"{module.__name__}.{name}", (vars(module), name), code, (*parents, module)
                )
            else:
                self._absent_attributes.append((vars(module), name))
        return snapshot

    def _describe_value(self, value: Any) -> None:
        is_callable = isinstance(value, FunctionType | BuiltinFunctionType | type | np.ufunc)
        if is_mutable_array(value):
            self._description.append("mutable array")  # an error if the code uses it
        elif isinstance(value, np.ndarray | np.generic):
            content = hashlib.sha256(value.tobytes()).digest()
            self._description.append(
                (type(value), value.dtype, value.shape, value.strides, content)
            )
        elif type(value) in _CONSTANTS or isinstance(value, np.dtype) or value is UNBOUND:
            self._description.append(repr(value))
        elif isinstance(value, ModuleType):
            self._has_state |= value.__name__.startswith(_STATEFUL)
            self._description.append(("module", value.__name__))
        elif is_callable and is_library(module := getattr(value, "__module__", None)):
            self._has_state |= str(module).startswith(_STATEFUL)
            self._description.append((module, value.__name__))
        else:
            self._describe_by_identity(value)

    def _describe_by_identity(self, value: object) -> None:
        """The code cache keeps this snapshot alive, and with it `value`."""
        self.is_portable = False
        self._description.append(("object", id(value)))
