"""The calls available in users' compiled code, with their result kinds and fast-path arguments."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from shmem.abi.rma import ABSENT, Atomic, DispatchKind, RmaOpcode, WaitMode
from shmem.api import collectives, lifecycle, memory, teams
from shmem.api.openshmem import atomics, locks, queries, rma, signals, waits
from shmem.api.openshmem import collectives as openshmem_collectives
from shmem.api.openshmem.constants import OP, SIGNAL
from shmem.collectives.algorithms import registry
from shmem.persistent.queue import Handle


class ResultKind(Enum):
    NONE = auto()
    BOOL = auto()
    INT = auto()
    INDEX = auto()  # or None
    INDICES = auto()  # a list, returned as a count and in the extra argument `indices`
    ELEMENT = auto()  # of the first argument
    VIEW = auto()  # like the first argument, at another address


class CallSpec(NamedTuple):
    function: Callable[..., Any]
    result: ResultKind = ResultKind.NONE
    dispatch_kind: DispatchKind = DispatchKind.PYTHON
    # Maps the arguments by name, of which only constants have values, to the fast path's arguments.
    map_arguments: Callable[[dict[str, Any]], tuple[Any, ...]] = lambda arguments: ()
    is_arithmetic: bool = False  # whether it computes on elements, and so needs their exact dtype
    is_query: bool = False  # whether it neither communicates nor synchronizes
    is_vector: bool = False  # whether it is a wait or test that takes `values`
    is_method: bool = False
    team_function: Callable[..., Any] | None = None  # replaces a `function` that takes no `team`


_MODULES = (
    atomics, collectives, lifecycle, locks, memory, openshmem_collectives, queries, rma, signals,
    teams, waits,
)  # fmt: skip
_FUNCTIONS = {name: getattr(module, name) for module in _MODULES for name in module.__all__}
CALLS: dict[str, CallSpec] = {}


def _add_calls(
    names: str, dispatch_kind: DispatchKind, result: ResultKind, *layout: Any, **flags: Any
) -> None:
    """Register `names`. In `layout`, a string names an argument and a callable computes one."""

    def resolve(part: Any, arguments: dict[str, Any]) -> Any:
        if isinstance(part, str):
            return arguments.get(part)
        return part(arguments) if callable(part) else part

    def map_arguments(arguments: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(resolve(part, arguments) for part in layout)

    for name in names.split():
        CALLS[name] = CallSpec(_FUNCTIONS[name], result, dispatch_kind, map_arguments, **flags)


def _add_rma(names: str, result: ResultKind, *layout: Any, **flags: Any) -> None:
    _add_calls(names, DispatchKind.FAST_PATH, result, *layout, **flags)


def _make_code_getter(name: str, codes: dict[Any, Any]) -> Callable[[dict[str, Any]], Any]:
    return lambda arguments: codes.get(arguments[name], arguments[name])


def _add_atomics() -> None:
    def add(name: str, fetching: str, operation: Any, value: Any, **flags: bool) -> None:
        layout = RmaOpcode.UPDATE, operation, "target", "pe", value, "cond"
        _add_rma(name, ResultKind.NONE, *layout, ABSENT, **flags)
        _add_rma(fetching, ResultKind.ELEMENT, *layout, ABSENT, **flags)
        _add_rma(f"{fetching}_nbi", ResultKind.NONE, *layout, "fetch", **flags)

    for op, operation in atomics.ATOMIC_OPERATIONS.items():
        fetching = "atomic_swap" if op == "set" else f"atomic_fetch_{op}"
        value = 1 if op == "inc" else "value"
        add(f"atomic_{op}", fetching, operation, value, is_arithmetic=operation is Atomic.ADD)
    add("", "atomic_compare_swap", Atomic.COMPARE_SWAP, "value")
    add(
        "atomic_op",
        "atomic_fetch_op",
        lambda arguments: atomics.ATOMIC_OPERATIONS.get(arguments["op"]),
        lambda arguments: 1 if arguments["op"] == "inc" else arguments["value"],
        is_arithmetic=True,
    )
    fetch = RmaOpcode.UPDATE, Atomic.FETCH
    _add_rma("g atomic_fetch", ResultKind.ELEMENT, *fetch, "source", "pe", None, None, ABSENT)
    _add_rma("atomic_fetch_nbi", ResultKind.NONE, *fetch, "source", "pe", None, None, "fetch")
    _add_rma("signal_fetch", ResultKind.ELEMENT, *fetch, "signal", ABSENT, None, None, ABSENT)
    store = RmaOpcode.UPDATE, Atomic.SET
    _add_rma("p", ResultKind.NONE, *store, "target", "pe", "value", None, ABSENT)


def _add_waits() -> None:
    cmp = _make_code_getter("cmp", waits.COMPARISONS)
    for name, result, opcode, operand in (
        ("wait_until", ResultKind.NONE, RmaOpcode.WAIT, "ivar"),
        ("signal_wait_until", ResultKind.ELEMENT, RmaOpcode.WAIT, "signal"),
        ("test", ResultKind.BOOL, RmaOpcode.TEST, "ivar"),
    ):
        _add_rma(name, result, opcode, WaitMode.ONE, operand, cmp, "value", False, None, None)
    for verb, opcode in (("wait_until", RmaOpcode.WAIT), ("test", RmaOpcode.TEST)):
        for mode, result in (
            (WaitMode.ALL, ResultKind.BOOL if opcode is RmaOpcode.TEST else ResultKind.NONE),
            (WaitMode.ANY, ResultKind.INDEX),
            (WaitMode.SOME, ResultKind.INDICES),
        ):
            name, prefix = f"{verb}_{mode.name.lower()}", (opcode, mode, "ivars", cmp)
            _add_rma(name, result, *prefix, "value", False, "status", "indices")
            vector_layout = *prefix, "values", True, "status", "indices"
            _add_rma(f"{name}_vector", result, *vector_layout, is_vector=True)


def _add_collectives() -> None:
    def add(names: str, collective: object, op: Any = "op", **flags: Any) -> None:
        layout = (lambda arguments: collective), "target", "source", op, "root", "team", None
        _add_calls(names, DispatchKind.CACHED_COLLECTIVE, ResultKind.NONE, *layout, **flags)

    add("barrier sync", registry.BARRIER)
    add("barrier_all sync_all", registry.BARRIER, team_function=collectives.barrier)
    add("allgather fcollect", registry.ALLGATHER)
    add("allreduce reduce", registry.ALLREDUCE, is_arithmetic=True)
    add("reduce_scatter", registry.REDUCE_SCATTER, is_arithmetic=True)
    add("alltoall", registry.ALLTOALL)
    add("broadcast", registry.BROADCAST)
    add("sum_inscan", registry.SCAN, lambda _: OP.SUM.value, is_arithmetic=True)
    add("sum_exscan", registry.EXCLUSIVE_SCAN, lambda _: OP.SUM.value, is_arithmetic=True)
    for op in OP:
        add(f"{op}_reduce", registry.ALLREDUCE, lambda _, op=op: op.value, is_arithmetic=True)


_COPY_ARGS = "target", "source", "pe", "size"
_BLOCK_ARGS = "target", "source", "pe", "nblocks", "tst", "sst", "bsize"
_SIGNAL_ARGS = "signal", "value", _make_code_getter("sigop", signals.SIGNAL_OPERATIONS)
_add_rma("my_pe", ResultKind.INT, RmaOpcode.MY_PE, is_query=True)
_add_rma("n_pes", ResultKind.INT, RmaOpcode.N_PES, is_query=True)
_add_rma("ptr team_ptr", ResultKind.VIEW, RmaOpcode.POINTER, "target", "pe", is_query=True)
_add_rma("fence quiet", ResultKind.NONE, RmaOpcode.FENCE)
_add_rma("pe_quiet", ResultKind.NONE, RmaOpcode.PE_FENCE, "pes")
_add_calls("session_start session_stop", DispatchKind.PYTHON, ResultKind.NONE, is_query=True)
_add_calls("query_initialized", DispatchKind.PYTHON, ResultKind.BOOL, is_query=True)
_add_rma("put", ResultKind.NONE, RmaOpcode.PUT, *_COPY_ARGS)
_add_rma("get", ResultKind.NONE, RmaOpcode.GET, *_COPY_ARGS)
_add_rma("iput", ResultKind.NONE, RmaOpcode.STRIDED_PUT, *_COPY_ARGS, "tst", "sst", 1)
_add_rma("iget", ResultKind.NONE, RmaOpcode.STRIDED_GET, *_COPY_ARGS, "tst", "sst", 1)
_add_rma("ibput", ResultKind.NONE, RmaOpcode.STRIDED_PUT, *_BLOCK_ARGS)
_add_rma("ibget", ResultKind.NONE, RmaOpcode.STRIDED_GET, *_BLOCK_ARGS)
_add_rma("put_signal", ResultKind.NONE, RmaOpcode.PUT_SIGNAL, *_COPY_ARGS, *_SIGNAL_ARGS)
_add_rma("signal_op", ResultKind.NONE, RmaOpcode.SIGNAL, "pe", *_SIGNAL_ARGS, is_arithmetic=True)
for _sigop in SIGNAL:
    _layout = RmaOpcode.SIGNAL, "pe", "signal", "value", _sigop
    _add_rma(f"signal_{_sigop.name.lower()}", ResultKind.NONE, *_layout, is_arithmetic=True)
_add_rma("set_lock", ResultKind.NONE, RmaOpcode.SET_LOCK, "lock")
_add_rma("test_lock", ResultKind.BOOL, RmaOpcode.TEST_LOCK, "lock")
_add_rma("clear_lock", ResultKind.NONE, RmaOpcode.CLEAR_LOCK, "lock")
_add_atomics()
_add_waits()
_add_collectives()
CALLS["Handle.commit"] = CallSpec(Handle.commit, is_method=True)
CALLS["Handle.restart"] = CallSpec(Handle.restart, is_method=True)
CALLS["Handle.wait"] = CallSpec(Handle.wait, is_method=True)
CALLS["Handle.query"] = CallSpec(Handle.query, ResultKind.INT, is_method=True)
