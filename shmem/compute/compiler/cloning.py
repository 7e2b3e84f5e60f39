"""Cloning of a kernel's snapshot into new Numba dispatchers, which hold no stale code."""

from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
from numba.core.registry import cpu_target

from shmem.compute.compiler.loop_versioning import KernelCompiler
from shmem.compute.compiler.scalars import ScalarCompiler
from shmem.compute.dependencies import (
    UNBOUND,
    FunctionSnapshot,
    KernelDependencies,
    ModuleSnapshot,
    is_mutable_array,
    rebuild_tuple,
)
from shmem.compute.runtime_scalars import RuntimeScalar


def _find_templates(function: object) -> list[Any]:
    cpu_target.typing_context.refresh()
    try:
        return list(cpu_target.typing_context.resolve_value_type(function).templates)
    except ValueError:
        return []


def _is_jitable(template: Any) -> bool:
    """Return whether `register_jitable` created `template`, making the function its overload."""
    code = getattr(getattr(template, "_overload_func", None), "__code__", None)
    return code is not None and code.co_qualname.startswith("register_jitable.")


class FunctionCloner:
    def __init__(self, kernel: KernelDependencies, boundscheck: bool) -> None:
        self._kernel = kernel
        self._options = {
            "nopython": True,
            "error_model": "numpy",
            "boundscheck": boundscheck,
            "no_cpython_wrapper": True,
            "no_cfunc_wrapper": True,
        }
        self._reads_scalars = kernel.scalars is not None and not kernel.inlines_scalars
        self._options["pipeline_class"] = ScalarCompiler if self._reads_scalars else KernelCompiler
        self.dispatchers: dict[FunctionSnapshot, Any] = {}
        self.cloned_all = True

    def clone_function(self, snapshot: FunctionSnapshot, **options: Any) -> Any:
        if self._reads_scalars and options.get("parallel"):
            raise TypeError("the threads of a parallel helper cannot read run-time scalars")
        original, function, code = snapshot.original, snapshot.function, snapshot.code
        namespace = {"__name__": function.__module__, "__builtins__": function.__builtins__}
        cells = {f"nonlocal {name}": CellType() for name in code.co_freevars}
        defaults = self._convert(f"a default argument of {code.co_name}", snapshot.defaults)
        clone = FunctionType(code, namespace, function.__name__, defaults, tuple(cells.values()))
        clone.__qualname__ = function.__qualname__
        self.dispatchers[snapshot] = dispatcher = numba.jit(clone, **self._options | options)
        for name, value in snapshot.variables.items():
            if value is UNBOUND:
                continue
            converted = self._convert(repr(name.removeprefix("nonlocal ")), value)
            if name in cells:
                cells[name].cell_contents = converted
            else:
                namespace[name] = converted
        if not getattr(original, "_can_compile", True):  # it has explicit signatures
            for signature in original.nopython_signatures:
                dispatcher.compile(signature)
            dispatcher.disable_compile()
        return dispatcher

    def _convert(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuild_tuple(value, [self._convert(name, item) for item in value])
        if is_mutable_array(value):
            raise TypeError(
                f"kernel {self._kernel.name} uses the array {name} from outside its arguments, and "
                "would read only a frozen copy. Pass it as an argument, or use a read-only copy."
            )
        if isinstance(value, RuntimeScalar) and not self._reads_scalars:
            return value.value
        if isinstance(value, ModuleSnapshot):
            module = ModuleType(value.name)
            vars(module)["__getattr__"] = partial(self._convert_attribute, module, value)
            return module
        if isinstance(value, FunctionSnapshot):
            return self.dispatchers.get(value) or self._clone_helper(value)
        return value

    def _convert_attribute(self, module: ModuleType, snapshot: ModuleSnapshot, name: str) -> Any:
        """Convert on demand, since the snapshot may have attributes that the code does not use."""
        if name not in snapshot.attributes:
            raise AttributeError(name)
        value = self._convert(f"'{snapshot.name}.{name}'", snapshot.attributes[name])
        return vars(module).setdefault(name, value)

    def _clone_helper(self, snapshot: FunctionSnapshot) -> Any:
        original = snapshot.original
        options = getattr(original, "targetoptions", {})
        templates = _find_templates(original) if original is snapshot.function else []
        if templates and not all(map(_is_jitable, templates)):
            self.cloned_all = False
            return original
        if templates:
            options = templates[0]._jit_options | {"inline": "never"}
            self.cloned_all = False  # these options are not in the digest
        elif options:  # a @numba.njit helper, whose default error model is Python's
            options = {"error_model": "python", "locals": original.locals} | options
        explicit = {key: option for key, option in options.items() if option is not None}
        return self.clone_function(snapshot, **explicit)
