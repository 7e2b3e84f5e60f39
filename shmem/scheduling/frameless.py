"""Fast paths that run without a Python frame, which would be a fifth of a small call's time."""

from collections.abc import Callable
from ctypes import addressof, create_string_buffer
from dataclasses import dataclass
from functools import wraps
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from shmem import dispatch
from shmem.abi.frameless import (
    MAX_OPERANDS,
    FramelessSite,
    GlobalCell,
    Operand,
    OperandKind,
    Parameter,
)
from shmem.abi.layout import WORD
from shmem.jit.library import get_core
from shmem.job.job import get_active_job
from shmem.scheduling.call_scope import set_vectorcall


class _Argument(NamedTuple):
    name: str


class _Arguments:
    def __getattr__(self, name: str) -> _Argument:
        return _Argument(name)


arg = _Arguments()  # `arg.x` is the operand that stands for the argument x


class OptionalArgument(NamedTuple):
    """The operand `substitute` if `argument` is None, or else `convert(argument)`."""

    argument: _Argument
    substitute: object
    convert: Callable[[Any], object] | None = None


_referenced_objects: list[object] = []  # the sites, and what only they point to


def _encode_operand(value: object, names: tuple[str, ...]) -> list[Operand]:
    match value:
        case _Argument(name):
            return [Operand(OperandKind.PARAMETER, names.index(name))]
        case OptionalArgument(_Argument(name), substitute, convert):
            first = Operand(OperandKind.OPTIONAL, names.index(name), id(convert) if convert else 0)
            return [first, *_encode_operand(substitute, names)]
        case GlobalCell():
            return [Operand(OperandKind.GLOBAL, addressof(value))]
        case MemberDescriptorType():  # CPython lays out a class's slots in alphabetical order
            owner: Any = value.__objclass__
            index = sorted(owner.__slots__).index(value.__name__)
            return [Operand(OperandKind.SLOT, owner.__base__.__basicsize__ + WORD * index)]
    return [Operand(OperandKind.CONSTANT, id(value))]


def _run_step(step: Callable[..., Any], *arguments: object) -> Any:
    return step(*arguments)


@dataclass
class _Site:
    entry_name: str
    operands: tuple[object, ...]
    get_self_type: Callable[[], type] | None
    handle_type: type | None

    def encode(self, function: Any) -> int:
        """Return the address of a FramelessSite, which is never freed."""
        code, defaults = function.__code__, function.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount]
        operands = [each for value in self.operands for each in _encode_operand(value, names)]
        assert max(len(names), len(operands)) <= MAX_OPERANDS and not code.co_kwonlyargcount
        parameter_kinds = OperandKind.PARAMETER, OperandKind.OPTIONAL
        used = {operand.source for operand in operands if operand.kind in parameter_kinds}
        used |= {0} if names[0] in ("self", "cls") else set()
        default_ids = [0] * (len(names) - len(defaults)) + list(map(id, defaults))
        parameters = [
            Parameter(id(name), default_ids[index], index in used)
            for index, name in enumerate(names)
        ]
        # Reports of waits and errors find the call's name and package in the stack.
        origin = {key: getattr(code, key) for key in ("co_name", "co_filename", "co_firstlineno")}
        run_in_frame = FunctionType(_run_step.__code__.replace(**origin), {})
        site = FramelessSite(
            parameter_count=len(names),
            operand_count=len(self.operands),
            returns_none=function.__annotations__["return"] is None,
            entry_point=addressof(dispatch.get_cell(self.entry_name)),
            run_in_frame=id(run_in_frame),
            self_type=id(self.get_self_type()) if self.get_self_type else 0,
            handle_type=id(self.handle_type) if self.handle_type else 0,
        )
        memory = create_string_buffer(b"".join(map(bytes, (site, *parameters, *operands))))
        _referenced_objects.append((memory, run_in_frame, self, code, defaults))
        return addressof(memory)


def fast_path[Function: Callable[..., Any]](
    entry_name: str,
    *operands: object,
    get_self_type: Callable[[], type] | None = None,
    handle_type: type | None = None,
) -> Callable[[Function], Function]:
    """Decorate the slow path of `dispatch.<entry_name>(*operands)`, which runs if that gives None.

    It also runs before any job, and if a parameter that is no operand differs from its default.
    Otherwise a call returns the entry point's result, or None if it is so annotated.

    An operand is a constant, `arg.x`, an `OptionalArgument`, a cell from `dispatch.get_cell`, or a
    slot descriptor of `get_self_type()`. A new `handle_type` gets the result in its first slot.
    """
    site = _Site(entry_name, operands, get_self_type, handle_type)

    def decorate(function: Any) -> Any:
        site_address = np.int64(0)  # `call_frameless` reads this and `function` from the closure

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal site_address
            if not get_active_job():  # the core library may not be loaded
                return function(*args, **kwargs)
            site_address = site_address or np.int64(site.encode(function))
            set_vectorcall(call, get_core().call_frameless)
            return call(*args, **kwargs)

        return call

    return decorate
