"""External helpers: users' functions that Numba compiles once, separately from any kernel.

They keep the constants of that compilation. This module finds them without importing Numba.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType, SimpleNamespace
from typing import Any

# The versions in the cache key determine the contents of these packages.
_LIBRARIES = ("builtins", "cmath", "math", "numba", "numpy", "operator", "_operator", "shmem")
# A function, and its Numba `CompileResult`s. Those are None if Numba does not retain them.
type ExternalHelper = tuple[FunctionType, list[Any] | None]


def is_library(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("shmem.kernels")


@lru_cache(1)
def _index_overloads(registry: Any, *_lengths: int) -> dict[int | str, list[Any]]:
    """Return users' overload templates, by their target's id and by its name as an attribute."""
    entries = [(each, [getattr(each, "_attr", "")]) for each in registry.attributes]
    for target, numba_type in registry.globals:
        keys = [id(target), getattr(target, "__name__", "")]
        entries += [(template, keys) for template in getattr(numba_type, "templates", ())]
    index = defaultdict(list)
    for template, keys in entries:
        function = getattr(template, "_overload_func", None)
        if isinstance(function, FunctionType) and not is_library(function.__module__):
            for key in keys:
                index[key].append(template)
    return index


def find_overloads(key: int | str) -> Iterator[ExternalHelper]:
    """Yield users' overloads of the object whose id is `key`, or of the attribute named `key`."""
    registry = getattr(sys.modules.get("numba.core.typing.templates"), "builtin_registry", None)
    if registry is not None:
        index = _index_overloads(registry, len(registry.globals), len(registry.attributes))
        for template in index.get(key, ()):
            # A method's results belong to another template, whose target is the overload itself.
            function = template._overload_func
            templates = template, *index.get(id(function), ())
            cached = [entry[0] for each in templates for entry in list(each._impl_cache.values())]
            yield function, [r for each in cached if each for r in each.overloads.values()]


def find_external_helpers(value: Any) -> Iterator[ExternalHelper]:
    """Yield the external helpers that compiled code runs when it calls `value`."""
    yield from find_overloads(id(value))
    dispatchers = []
    match type(value).__name__ if str(type(value).__module__).startswith("numba.") else None:
        case "CFunc":
            yield value._pyfunc, [SimpleNamespace(library=value._library, type_annotation=None)]
        case "_Intrinsic":
            yield value._defn, None
        case "DUFunc" | "GUFunc":
            dispatchers = [value._dispatcher]
        case "JitClassType":
            class_type = value.class_type
            for methods in class_type.jit_methods, class_type.jit_static_methods:
                dispatchers += methods.values()
            for accessors in class_type.jit_props.values():
                dispatchers += accessors.values()
    yield from ((each.py_func, list(each.overloads.values())) for each in dispatchers)


def iterate_compiled_constants(result: Any) -> Iterator[tuple[FunctionType, str, Any]]:
    """Yield the function, name and value of each global and closure variable in `result`'s IR."""
    annotation = result.type_annotation  # a string if `result` is from Numba's disk cache
    for block in getattr(annotation, "blocks", {}).values():
        function = annotation.func_id.func
        lines = {line for *_, line in function.__code__.co_lines()}
        for statement in block.body:
            node: Any = getattr(statement, "value", None)
            # The location excludes the variables of inlined functions.
            if type(node).__name__ in ("Global", "FreeVar") and (
                node.loc.filename == function.__code__.co_filename and node.loc.line in lines
            ):
                yield function, node.name, node.value
