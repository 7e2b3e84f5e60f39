"""Kernel calls without a Python frame, which would cost more than a small kernel."""

import inspect
from array import array
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from shmem import dispatch
from shmem.abi.kernels import APPLY_ARGUMENTS, MUST_BE_NONE, ElementwiseSite
from shmem.scheduling.call_scope import set_vectorcall


def _encode_site(function: Any, kernel: Any, casting: str) -> bytes:
    """Return an ElementwiseSite. The arguments keep alive what it points to.

    The parameters of `function` without a default are the kernel's inputs. Those in
    APPLY_ARGUMENTS are passed on, and with another that is not None, `function` runs.
    """
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]  # interned, as the keywords of most calls are
    parameters = inspect.signature(function).parameters
    inputs = [
        name
        for name in names
        if name != "out" and parameters[name].default is inspect.Parameter.empty
    ]
    indices = {name: index for index, name in enumerate((*APPLY_ARGUMENTS, *inputs)) if index}
    site = ElementwiseSite(id(kernel.owner_cell), id(casting), len(names), len(indices) + 1)
    words = [word for name in names for word in (id(name), indices.get(name, MUST_BE_NONE))]
    return bytes(site) + bytes(array("q", words))


def _enable_vectorcall(wrapper: Callable[..., Any], export: str) -> None:
    """Not a part of the wrapper, since cloudpickle cannot pickle the globals that this uses."""
    set_vectorcall(wrapper, dispatch.get_kernel_library().address(export))


def skip_when_cached(
    function: Callable[..., Any], export: str, make_site: Callable[[], object]
) -> Callable[..., Any]:
    """Return `function`, except that the compiled `export` runs the calls that are in the table."""
    cached_site = None  # `export` reads this and `function` from the closure

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal cached_site
        result = function(*args, **kwargs)
        cached_site = make_site()
        _enable_vectorcall(call, export)
        return result

    return call


def skip_elementwise(function: Callable[..., Any], kernel: Any, casting: str) -> Callable[..., Any]:
    make_site = partial(_encode_site, function, kernel, casting)
    return skip_when_cached(function, "call_elementwise", make_site)
