"""The run-time side of calls from users' compiled code. This module does not need Numba.

Compiled code contains no address and no runtime logic, only a call's name and argument kinds. On
first execution, `bind` turns those into a `CallSite`. Code in Numba's cache therefore stays valid
in any process and under later versions, provided that `bind`, `Raised` and the kinds keep their
names and meanings. An argument's kind is one of:

    ("constant", value)   ("array", dtype)   ("number", dtype)   ("string", None)   ("object", None)
"""

import ctypes
import inspect
import sys
import threading
import weakref
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from shmem.abi.dtypes import is_half
from shmem.abi.executor import OBJECT_HEADER, WRITEABLE, ArrayObject
from shmem.abi.layout import WORD
from shmem.abi.object_layouts import read_words
from shmem.abi.rma import DESCRIPTOR_WORDS, ArgumentSlot, CallSite, DispatchKind
from shmem.abi.state import process
from shmem.api.openshmem.jit_calls import CALLS, ResultKind
from shmem.api.teams import Team, make_team
from shmem.collectives.team_handle import get_comm
from shmem.compute.collective_kernel import is_in_collective_kernel, make_nested_comm
from shmem.jit.library import get_core
from shmem.jit.rma_library import get_rma_library
from shmem.job.job import Job, JobLocal, get_active_job
from shmem.job.lifecycle import get_current_job, on_finalize
from shmem.memory.addresses import get_address
from shmem.memory.heap import find_base_allocation
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import ShmemError

ArgumentKinds = tuple[tuple[str, str, Any], ...]  # the parameter, its kind, and the value or dtype

_saved_errors: dict[int, BaseException] = {}
on_finalize.append(_saved_errors.clear)  # compiled code may catch `Raised` and leave an entry


class Raised(Exception):
    """The fixed class that compiled code raises. Its constructor raises the saved exception."""

    def __init__(self) -> NoReturn:
        raise _saved_errors.pop(threading.get_ident(), None) or ShmemError("the job was finalized")


def _save_error(error: BaseException) -> None:
    _saved_errors[threading.get_ident()] = error
    if sys._getframe().f_back is None and (job := get_active_job()):
        job.abort(error)  # on a thread of `prange`, whose exceptions Numba drops


def _check_signals() -> None:
    """Do nothing: on function entry, Python runs signal handlers and may release the GIL."""


def _make_nested_team(job: Job) -> Team:
    team = make_team(job, make_nested_comm(job))
    weakref.finalize(team, setattr, process, "kernel_team", 0)  # another team may reuse its `id`
    return team


_nested_team = JobLocal(_make_nested_team)


@cache
def _intern_dtype(description: Any) -> np.dtype:
    """Return one object for all equal dtypes, because the fast paths compare them by identity."""
    return np.dtype(description)


def _get_object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


class _RuntimeArgument(NamedTuple):
    """An argument whose value is known only at run time."""

    position: int
    kind: str
    dtype: Any

    def make_slot(self) -> ArgumentSlot:
        if self.kind == "array":
            return ArgumentSlot(self.position, id(np.ndarray), id(self.dtype))
        return ArgumentSlot(self.position, id(self.dtype.type) if self.kind == "number" else 0)

    def read(self, descriptors: int, is_arithmetic: bool) -> Any:
        body = descriptors + self.position * DESCRIPTOR_WORDS * WORD + OBJECT_HEADER
        if self.kind == "array":
            return _make_array_view(ArrayObject.from_address(body), self.dtype, is_arithmetic)
        if self.kind == "number":
            return np.frombuffer(ctypes.string_at(body, self.dtype.itemsize), self.dtype).item()
        address, length, width = read_words(body, 3)
        if self.kind == "object":
            return _get_object_at(address)
        code_points = np.frombuffer(ctypes.string_at(address, length * width), f"u{width}")
        return "".join(map(chr, code_points))


def _make_array_view(fields: ArrayObject, dtype: np.dtype, is_arithmetic: bool) -> np.ndarray:
    parent = _get_object_at(fields.base) if fields.base else None
    if isinstance(parent, np.ndarray):
        allocation = find_base_allocation(parent)
        if allocation is not None and allocation.is_freed:
            return parent  # validation rejects it, even if its address has been reused
        if is_arithmetic and dtype == np.uint16 and is_half(parent.dtype):
            dtype = parent.dtype  # a kernel sees only the bits
    interface = {
        "version": 3,
        "data": (fields.data, not fields.flags & WRITEABLE),
        "typestr": f"|V{dtype.itemsize}",
        "shape": read_words(fields.shape, fields.ndim),
        "strides": read_words(fields.strides, fields.ndim),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def _convert_constant(constant: object) -> object:
    is_word = isinstance(constant, int) and not isinstance(constant, bool) and abs(constant) < 2**63
    return np.int64(cast(int, constant)) if is_word else constant


class _BoundCallSite:
    def __init__(self, name: str, kinds: ArgumentKinds) -> None:
        self._name, self._call = name, CALLS[name]
        self._arguments: dict[str, Any] = {
            parameter: detail
            if kind == "constant"
            else _RuntimeArgument(position, kind, None if detail is None else _intern_dtype(detail))
            for position, (parameter, kind, detail) in enumerate(kinds)
        }
        parameters = inspect.signature(self._call.function).parameters.items()
        bound = {name: parameter.default for name, parameter in parameters} | self._arguments
        kind = self._call.dispatch_kind if self._is_eligible(bound) else DispatchKind.PYTHON
        self._operands = () if kind is DispatchKind.PYTHON else self._call.map_arguments(bound)
        if kind is DispatchKind.FAST_PATH:
            self._operands = tuple(map(_convert_constant, self._operands))
        slots = [
            part.make_slot() if isinstance(part, _RuntimeArgument) else ArgumentSlot(-1, id(part))
            for part in self._operands
        ]
        self._slots = (ArgumentSlot * len(slots))(*slots)
        self._call_python = self.call_python
        self.site = CallSite(
            entry=get_rma_library().enter_call_site,
            kind=kind,
            n_slots=len(self._slots),
            slots=ctypes.addressof(self._slots),
            call_python=id(self._call_python),
        )

    def _is_eligible(self, bound: dict[str, Any]) -> bool:
        """Return whether the fast path can validate arguments of these kinds."""
        dynamic = {name: each for name, each in bound.items() if isinstance(each, _RuntimeArgument)}
        if bound.get("stream") is not None:
            return False
        if self._call.dispatch_kind is DispatchKind.CACHED_COLLECTIVE:
            # The call cache is keyed on an option's identity, which a descriptor lacks.
            if bound.get("size") is not None or dynamic.keys() & {"op", "root"}:
                return False
        elif bound.get("ctx") is not None or bound.get("team") is not None or "op" in dynamic:
            return False
        return not any(
            each.kind == "string" or (self._call.is_arithmetic and each.dtype == np.uint16)
            for each in dynamic.values()
        )

    def call_python(self, descriptors: int, result: int) -> None:
        call, function = self._call, self._call.function
        if not call.is_query:
            forbid_capture(f"{self._name} in compiled code that is not a kernel")
        arguments = {
            name: each.read(descriptors, call.is_arithmetic)
            if isinstance(each, _RuntimeArgument)
            else each
            for name, each in self._arguments.items()
        }
        if call.dispatch_kind is DispatchKind.CACHED_COLLECTIVE and is_in_collective_kernel():
            job = get_current_job()
            if get_comm(job, arguments.get("team")) is not job.world:
                raise ValueError(
                    f"{self._name}: team must be the world in a kernel. Call the collectives of "
                    "other teams outside it, or in a plain @numba.njit function."
                )
            arguments["team"] = team = _nested_team.get(job)
            process.kernel_team = id(team)
            function = call.team_function or function
        indices = arguments.pop("indices", None)
        value = function(**arguments)

        dtype = np.dtype(np.int64)
        if call.result is ResultKind.ELEMENT:
            dtype = next(iter(arguments.values())).dtype
        elif call.result is ResultKind.VIEW:
            if value is None:
                raise ValueError(
                    f"{self._name}: PE {arguments['pe']} is on another host, or the team is invalid"
                )
            value = get_address(value)
        elif call.result is ResultKind.INDICES:
            indices[: len(value)] = value
            value = len(value)
        bits = np.array(-1 if value is None else value, dtype)
        ctypes.memmove(result, get_address(bits), bits.nbytes)


_call_sites: dict[tuple[str, ArgumentKinds], _BoundCallSite] = {}


def bind(name: str, kinds: ArgumentKinds) -> int:
    """Return the address of a `CallSite` that lives as long as the process, or 0 on an error."""
    try:
        process.run_cached = id(get_core().run_unpacked)
        process.save_error, process.check_signals = id(_save_error), id(_check_signals)
        bound_site = _call_sites.setdefault((name, kinds), _BoundCallSite(name, kinds))
        return ctypes.addressof(bound_site.site)
    except BaseException as error:
        _saved_errors[threading.get_ident()] = error
        return 0
