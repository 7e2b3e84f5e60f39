"""The Python side of all fast paths: loads their entry points, and fills and clears the call table.

Each entry point is a global of this module, which callers must look up at every call, and which
only `set_global` replaces. It returns None, with no effect, if the call must take the slow path.
See `native.dispatch` for the arguments.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from shmem.abi.executor import CALL_TABLE_SLOTS, PENDING_TASK, CallTableSlot, CollectiveBinder
from shmem.abi.frameless import GlobalCell
from shmem.abi.state import process
from shmem.jit.library import Library, common_libraries, get_core
from shmem.jit.rma_library import get_rma_library
from shmem.job.communicator import Communicator
from shmem.job.lifecycle import on_finalize, on_fork
from shmem.memory.dtype_gaps import has_gaps
from shmem.memory.foreign import try_view_foreign
from shmem.program.executable import Executable

# (collective, target, source, option, root, team). Programs serve every size, so it has no size.
type Key = tuple[object, object, object, object, object, object]
type EntryPoint = Callable[..., Any]
SCALAR_ROOT_TYPES = np.int32, np.int64  # a key has their value, since each use is a new object


class _KernelLibrary(Library):
    launch_cached: EntryPoint
    apply_cached: EntryPoint
    repeat_cached: EntryPoint
    find_call: EntryPoint
    are_eligible: EntryPoint
    call_elementwise: int
    call_launch: int


class _PicklerLibrary(Library):
    pickle_plain_object: EntryPoint
    unpickle_plain_object: EntryPoint
    unpickle_frame: int


@cache
def _get_pickler_library() -> _PicklerLibrary:
    library = _PicklerLibrary("pickler", ["dispatch.unpickler"])
    process.unpickle_frame = library.unpickle_frame
    return library


class _RequestLibrary(Library):
    finish_handle: EntryPoint
    finish_handles: EntryPoint
    test_handles: EntryPoint
    start_handle: EntryPoint
    start_handles: EntryPoint


@cache
def _get_request_library() -> _RequestLibrary:
    return _RequestLibrary("mpi_requests", ["dispatch.mpi_requests"])


class _MessageLibrary(Library):
    transfer_blocking: EntryPoint
    transfer_nonblocking: EntryPoint
    finish_request: EntryPoint
    finalize_request: int
    run_command: EntryPoint
    get_spec_key: EntryPoint
    progress_messages: int
    has_progress: int


class _RoundLibrary(Library):
    prepare_cached: EntryPoint
    enqueue_rounds: EntryPoint
    commit_round: EntryPoint
    wait_round: EntryPoint
    query_rounds: Callable[..., int]
    run_rounds: Callable[[int, int, int], None]
    yield_until: int


class _WindowLibrary(Library):
    access_window: EntryPoint
    synchronize_window: EntryPoint


@cache
def _get_window_library() -> _WindowLibrary:
    return _WindowLibrary("windows", ["dispatch.window_access"])


@cache
def get_round_library() -> _RoundLibrary:
    return _RoundLibrary("rounds", ["dispatch.rounds"])


class _FrameLibrary(Library):
    exchange_frames: EntryPoint
    read_frames: EntryPoint
    pack_frames: int


@cache
def get_frame_library() -> _FrameLibrary:
    return _FrameLibrary("frames", ["dispatch.frames"])


class _MpiLibrary(Library):
    run_mpi: EntryPoint
    advance_program: EntryPoint
    start_program: EntryPoint
    get_spec_key: EntryPoint


@cache
def get_mpi_library() -> _MpiLibrary:
    return _MpiLibrary("mpi_collectives", ["dispatch.mpi_collectives"])


@cache
def get_kernel_library() -> _KernelLibrary:
    modules = ["dispatch.kernel_launch", "dispatch.elementwise", "dispatch.repeated_calls"]
    return _KernelLibrary("kernel_calls", modules)


@cache
def get_message_library() -> _MessageLibrary:
    return _MessageLibrary("messages", ["dispatch.p2p"])


_cells: dict[str, GlobalCell] = {}
_get_c_function = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCFunction_GetFunction", ctypes.pythonapi)
)


def get_cell(name: str) -> GlobalCell:
    """Return the copy of the global `name` that compiled code reads."""
    if name not in _cells:
        _cells.setdefault(name, _make_cell(globals()[name]))
    return _cells[name]


def _make_cell(value: object) -> GlobalCell:
    return GlobalCell(value, _get_c_function(value) if type(value) is BuiltinFunctionType else 0)


def set_global(name: str, value: object) -> None:
    """Set a global and its cell. A builtin must be an entry point."""
    cell, function = get_cell(name), _make_cell(value).function
    # No call separates these stores, so no other thread sees only some.
    globals()[name] = cell.value = value
    cell.function = function


def _make_stub(name: str, get_library: Callable[[], Library]) -> EntryPoint:
    """Return a function that replaces itself with the entry point `name` once a job runs."""

    def load_and_call(*arguments: object) -> Any:
        if process.fast_path_blockers % PENDING_TASK:
            return None
        set_global(name, entry_point := getattr(get_library(), name))
        return entry_point(*arguments)

    return load_and_call


def _fall_back(*arguments: object) -> None:
    return None


run_cached = _make_stub("run_cached", get_core)
start_cached = _make_stub("start_cached", get_core)
run_alltoallv = _make_stub("run_alltoallv", get_core)
exchange_frames = _make_stub("exchange_frames", get_frame_library)
run_mpi = _make_stub("run_mpi", get_mpi_library)
advance_program = _make_stub("advance_program", get_mpi_library)
run_rma = _make_stub("run_rma", get_rma_library)
access_window = _make_stub("access_window", _get_window_library)
synchronize_window = _make_stub("synchronize_window", _get_window_library)
launch_cached = _make_stub("launch_cached", get_kernel_library)
apply_cached = _make_stub("apply_cached", get_kernel_library)
find_call = _make_stub("find_call", get_kernel_library)
are_eligible = _make_stub("are_eligible", get_kernel_library)
prepare_cached = _make_stub("prepare_cached", get_round_library)
enqueue_rounds = _make_stub("enqueue_rounds", get_round_library)
query_rounds = _make_stub("query_rounds", get_round_library)
commit_round = _make_stub("commit_round", get_round_library)
wait_round = _make_stub("wait_round", get_round_library)
pickle_plain_object = _make_stub("pickle_plain_object", _get_pickler_library)
unpickle_plain_object = _make_stub("unpickle_plain_object", _get_pickler_library)
finish_handle = _make_stub("finish_handle", _get_request_library)
finish_handles = _make_stub("finish_handles", _get_request_library)
test_handles = _make_stub("test_handles", _get_request_library)
start_handle = _make_stub("start_handle", _get_request_library)
start_handles = _make_stub("start_handles", _get_request_library)
# `enable_messages` sets these, since they need a job's endpoint. The first argument of a transfer
# is the address of a CommInfo, or 0 to fall back.
transfer_blocking: EntryPoint = _fall_back
transfer_nonblocking: EntryPoint = _fall_back
# The same two, for calls that decode foreign operands themselves, or have none.
transfer_message: EntryPoint = _fall_back
post_message: EntryPoint = _fall_back
finish_request: EntryPoint = _fall_back
world_comm_info = 0

_slots = (CallTableSlot * CALL_TABLE_SLOTS)()
_slot_bytes = memoryview(_slots).cast("B")
_EMPTY_SLOTS = bytes(len(_slot_bytes))
process.call_table = ctypes.addressof(_slots)
_programs: list[tuple[object, ...]] = []  # the references that `_slots` borrows
_keys_by_comm: dict[int, set[bytes]] = {}  # by address


@cache
def enable_messages(request_type: type) -> None:
    """Load the message fast paths, which create and finalize objects of `request_type`."""
    library = get_message_library()
    process.request_type, process.progress_messages = id(request_type), library.progress_messages
    request_type.__del__ = library.get_method("finalize_request", request_type)  # type: ignore[attr-defined]
    for name in ("transfer_blocking", "transfer_nonblocking", "finish_request"):
        set_global(name, getattr(library, name))
    set_global("transfer_message", library.transfer_blocking)
    set_global("post_message", library.transfer_nonblocking)


def insert_entry(key: bytes, binder: bytes, value: object, references: object) -> None:
    """Add a call to the table. `find_call` returns a tuple that starts with `value`.

    `references` must keep alive every object whose address is in `key` or `binder`.
    """
    if len(_programs) >= CALL_TABLE_SLOTS // 2:
        clear_cache()
    get_core().fill_slot(_programs, key, binder, (value, key, binder, references))
    if isinstance(value, Executable):
        for comm in value.comms:
            _keys_by_comm.setdefault(comm.address, set()).add(key)


def pack_key(key: Key) -> bytes:
    """Return the words that `find_binder` looks up. `key` has dtypes or None for the operands."""
    collective, *dtypes, option, root, team = key
    dtype_words = [0 if dtype is None else id(dtype) for dtype in dtypes]
    root_word = 2 * int(root) + 1 if isinstance(root, SCALAR_ROOT_TYPES) else id(root)
    return bytes(array("q", (id(collective), *dtype_words, id(option), root_word, id(team))))


def insert_program(
    key: Key,
    program: Executable,
    copy_counts: Callable[[], np.ndarray] | None = None,
    **fields: int,
) -> None:
    """Add a collective to the table, if it is eligible. `fields` are of its CollectiveBinder."""
    collective, target, source, option, root, team = key
    if not isinstance(option, str | int | None):
        return  # its value could change under the same identity
    if not (root is None or isinstance(root, int) or type(root) in SCALAR_ROOT_TYPES):
        return
    operands = map(try_view_foreign, (target, source))
    dtypes = [each.dtype if type(each) is np.ndarray else None for each in operands]
    blocks = fields["target_blocks"], fields["source_blocks"]
    if any(used and dtype is None for used, dtype in zip(blocks, dtypes, strict=True)):
        return  # a subclass, whose fields the compiled code does not trust
    if any(dtype is not None and has_gaps(dtype) for dtype in dtypes):
        return  # the program writes whole elements
    words = pack_key((collective, dtypes[0], dtypes[1], option, root, team))
    binder = CollectiveBinder(
        context=program.context_address,
        comm=fields.pop("comm", 0) or program.comms[0].address,
        copy_counts=id(copy_counts),
        **fields,
    )
    references = collective, dtypes, option, root, team, copy_counts
    insert_entry(words, bytes(binder), program, references)


def forget_comm(comm: Communicator) -> None:
    """Make sure that the table has no call on `comm`."""
    for key in _keys_by_comm.pop(comm.address, ()):
        get_core().retire_slot(_programs, key)


def clear_cache() -> None:
    """Empty the call table."""
    if _programs:
        _keys_by_comm.clear()
        # No call may separate the two stores: a thread, signal handler or finalizer could insert
        # an entry there, and its slot would outlive the references.
        _slot_bytes[:], _programs[:] = _EMPTY_SLOTS, ()


def _invalidate_fast_paths() -> None:
    """Drop every reference to the job that has ended."""
    set_global("world_comm_info", 0)
    process.message_endpoint = 0
    clear_cache()


common_libraries += get_message_library, get_rma_library
on_finalize.append(_invalidate_fast_paths)
on_fork.append(_invalidate_fast_paths)
