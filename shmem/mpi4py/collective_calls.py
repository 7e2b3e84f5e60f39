"""The blocking, non-blocking and persistent methods of each collective on buffers.

The body of a method is its slow path, which builds a `Plan`, and caches the program.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.call_names import get_mpi_names
from shmem.abi.mpi_collectives import MpiBinder
from shmem.abi.state import process
from shmem.collectives.algorithms.registry import Collective
from shmem.mpi4py import collective_recipes as recipes
from shmem.mpi4py.collective_plan import Call, Plan
from shmem.mpi4py.collective_queue import PersistentCollective, get_queue
from shmem.mpi4py.comm_base import CommBase, comm_fast_path
from shmem.mpi4py.constants import IN_PLACE
from shmem.mpi4py.info import INFO_NULL, Info, parse_info
from shmem.mpi4py.op import SUM, Op
from shmem.mpi4py.request import (
    Operation,
    Prequest,
    Request,
    make_persistent_request,
    make_request,
)
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.frameless import arg
from shmem.scheduling.pending import has_pending_work, wait_for_dependencies
from shmem.scheduling.stream import run_operations, submit_operations

type Builder = Callable[[Plan, Any, Any], None]
type Methods = tuple[Callable[..., None], Callable[..., Request], Callable[..., Prequest]]

process.in_place = id(IN_PLACE)


class CollectiveBase(CommBase):
    def _create_offload(self) -> Callable[..., Operation]:
        return get_queue(self).offload


def _build_plan(comm: CommBase, call: Call, sendbuf: Any, recvbuf: Any, op: Any, root: Any) -> Plan:
    plan = Plan(comm, call, op, root)
    call.build(plan, sendbuf, recvbuf)
    return plan


def _cache_plan(plan: Plan, key: dispatch.Key, is_blocking: bool) -> None:
    call, recvbuf, sendbuf, op, root, team = key
    if plan.cache_entry is None:
        recipes.cache_recipe(plan, key, is_blocking)
    elif root is None or type(root) in (int, *dispatch.SCALAR_ROOT_TYPES):
        operation, fields = plan.cache_entry
        program, table = recipes.get_program(plan, operation)
        get_key = dispatch.get_mpi_library().get_spec_key
        key = call, get_key(recvbuf), get_key(sendbuf), op, root, team
        binder = MpiBinder(program.context_address, plan.comm.address, table=table, **fields)
        dispatch.insert_entry(dispatch.pack_key(key), bytes(binder), program, key)


def _normalize_spec(spec: Any) -> Any:
    data = spec[0] if type(spec) in (list, tuple) and spec else spec
    if data is IN_PLACE:
        return data
    if type(data).__module__ != "torch":
        return spec
    try:
        array = np.from_dlpack(data)
    except BufferError, RuntimeError:  # the plan handles it, unless this rank ignores the buffer
        return spec
    return array if data is spec else (array, *spec[1:])


def _normalize_specs(sendbuf: Any, recvbuf: Any) -> tuple[Any, Any]:
    """Unwrap IN_PLACE from a list, and view torch's tensors, which have no buffer protocol."""
    source = _normalize_spec(sendbuf)
    return source, source if recvbuf is sendbuf else _normalize_spec(recvbuf)


def run_call(
    comm: CommBase, call: Call, sendbuf: Any, recvbuf: Any, op: Any = None, root: Any = None
) -> None:
    if recipes.run_recipe(call, recvbuf, sendbuf, op, root, team := comm.team):
        return
    sendbuf, recvbuf = _normalize_specs(sendbuf, recvbuf)
    key = call, recvbuf, sendbuf, op, root, team
    if not dispatch.run_mpi(*key):
        plan = _build_plan(comm, call, sendbuf, recvbuf, op, root)
        submit_operations(plan.job, plan.operations, None)
        _cache_plan(plan, key, is_blocking=True)


def start_call(
    comm: CollectiveBase, call: Call, sendbuf: Any, recvbuf: Any, op: Any = None, root: Any = None
) -> Operation:
    team, completion = comm.team, (comm._offload, recipes.DeferredUnpacking)
    started: Operation | None
    if started := recipes.run_recipe(call, recvbuf, sendbuf, op, root, team, *completion):
        return started
    sendbuf, recvbuf = _normalize_specs(sendbuf, recvbuf)
    key = call, recvbuf, sendbuf, op, root, team
    if started := dispatch.run_mpi(*key, comm._offload):
        return started
    plan = _build_plan(comm, call, sendbuf, recvbuf, op, root)
    if has_pending_work():
        wait_for_dependencies(plan.job, Footprint(plan.operations))
    _cache_plan(plan, key, is_blocking=False)
    return get_queue(comm).submit(partial(run_operations, plan.job, plan.operations), plan.arrays)


def prepare_call(
    comm: CommBase,
    call: Call,
    info: Info,
    sendbuf: Any,
    recvbuf: Any,
    op: Any = None,
    root: Any = None,
) -> Prequest:
    parse_info(info)
    sendbuf, recvbuf = _normalize_specs(sendbuf, recvbuf)
    plan = _build_plan(comm, call, sendbuf, recvbuf, op, root)
    collective = PersistentCollective(plan)
    return make_persistent_request(collective.start, collective.free, collective.fast_start)


def make_calls(method: str, build: Builder, pattern: Collective) -> list[Call]:
    """Return the blocking, non-blocking and persistent forms of `method`."""
    return [Call(name, build, pattern) for name in get_mpi_names(method)]


def _name_methods(calls: list[Call], summary: str, *methods: Any) -> Any:
    """Name `methods` after their calls, also in their code, which error reports quote."""
    summaries = summary, f"Start a `{calls[0].name}`.", f"Return a persistent `{calls[0].name}`."
    for call, method, docstring in zip(calls, methods, summaries, strict=True):
        method.__doc__ = docstring
        method.__name__, method.__qualname__ = call.name.removeprefix("Comm."), call.name
        body = inspect.unwrap(method)
        body.__code__ = body.__code__.replace(co_name=method.__name__, co_qualname=call.name)
    return methods


def _run_fast(call: Call, *operands: object) -> Any:
    return comm_fast_path("run_mpi", call, *operands, CommBase.team)


def _start_fast(call: Call, *operands: object) -> Any:
    operands += CommBase.team, CommBase._offload
    return comm_fast_path("run_mpi", call, *operands, handle_type=Request)


# One function for each list of parameters. Forwarding them would cost more than a small call does.


def define_barrier(calls: list[Call], summary: str) -> Methods:
    blocking, nonblocking, persistent = calls

    @_run_fast(blocking, None, None, None, None)
    def run(self: CollectiveBase) -> None:
        run_call(self, blocking, None, None)

    @_start_fast(nonblocking, None, None, None, None)
    def start(self: CollectiveBase) -> Request:
        return make_request(start_call(self, nonblocking, None, None))

    def prepare(self: CollectiveBase, info: Info = INFO_NULL) -> Prequest:
        return prepare_call(self, persistent, info, None, None)

    return _name_methods(calls, summary, run, start, prepare)


def define_broadcast(calls: list[Call], summary: str) -> Methods:
    blocking, nonblocking, persistent = calls

    @_run_fast(blocking, arg.buf, arg.buf, None, arg.root)
    def run(self: CollectiveBase, buf: Any, root: int = 0) -> None:
        run_call(self, blocking, buf, buf, None, root)

    @_start_fast(nonblocking, arg.buf, arg.buf, None, arg.root)
    def start(self: CollectiveBase, buf: Any, root: int = 0) -> Request:
        return make_request(start_call(self, nonblocking, buf, buf, None, root))

    def prepare(self: CollectiveBase, buf: Any, root: int = 0, info: Info = INFO_NULL) -> Prequest:
        return prepare_call(self, persistent, info, buf, buf, None, root)

    return _name_methods(calls, summary, run, start, prepare)


def define_exchange(calls: list[Call], summary: str) -> Methods:
    blocking, nonblocking, persistent = calls

    @_run_fast(blocking, arg.recvbuf, arg.sendbuf, None, None)
    def run(self: CollectiveBase, sendbuf: Any, recvbuf: Any) -> None:
        run_call(self, blocking, sendbuf, recvbuf)

    @_start_fast(nonblocking, arg.recvbuf, arg.sendbuf, None, None)
    def start(self: CollectiveBase, sendbuf: Any, recvbuf: Any) -> Request:
        return make_request(start_call(self, nonblocking, sendbuf, recvbuf))

    def prepare(
        self: CollectiveBase, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL
    ) -> Prequest:
        return prepare_call(self, persistent, info, sendbuf, recvbuf)

    return _name_methods(calls, summary, run, start, prepare)


def define_rooted(calls: list[Call], summary: str) -> Methods:
    blocking, nonblocking, persistent = calls

    @_run_fast(blocking, arg.recvbuf, arg.sendbuf, None, arg.root)
    def run(self: CollectiveBase, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        run_call(self, blocking, sendbuf, recvbuf, None, root)

    @_start_fast(nonblocking, arg.recvbuf, arg.sendbuf, None, arg.root)
    def start(self: CollectiveBase, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return make_request(start_call(self, nonblocking, sendbuf, recvbuf, None, root))

    def prepare(
        self: CollectiveBase, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        return prepare_call(self, persistent, info, sendbuf, recvbuf, None, root)

    return _name_methods(calls, summary, run, start, prepare)


def define_reduction(calls: list[Call], summary: str) -> Methods:
    blocking, nonblocking, persistent = calls

    @_run_fast(blocking, arg.recvbuf, arg.sendbuf, arg.op, None)
    def run(self: CollectiveBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        run_call(self, blocking, sendbuf, recvbuf, op)

    @_start_fast(nonblocking, arg.recvbuf, arg.sendbuf, arg.op, None)
    def start(self: CollectiveBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return make_request(start_call(self, nonblocking, sendbuf, recvbuf, op))

    def prepare(
        self: CollectiveBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL
    ) -> Prequest:
        return prepare_call(self, persistent, info, sendbuf, recvbuf, op)

    return _name_methods(calls, summary, run, start, prepare)


def define_rooted_reduction(calls: list[Call], summary: str) -> Methods:
    blocking, nonblocking, persistent = calls

    @_run_fast(blocking, arg.recvbuf, arg.sendbuf, arg.op, arg.root)
    def run(self: CollectiveBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        run_call(self, blocking, sendbuf, recvbuf, op, root)

    @_start_fast(nonblocking, arg.recvbuf, arg.sendbuf, arg.op, arg.root)
    def start(
        self: CollectiveBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0
    ) -> Request:
        return make_request(start_call(self, nonblocking, sendbuf, recvbuf, op, root))

    def prepare(
        self: CollectiveBase,
        sendbuf: Any,
        recvbuf: Any,
        op: Op = SUM,
        root: int = 0,
        info: Info = INFO_NULL,
    ) -> Prequest:
        return prepare_call(self, persistent, info, sendbuf, recvbuf, op, root)

    return _name_methods(calls, summary, run, start, prepare)
