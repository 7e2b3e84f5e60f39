"""`Win`: one-sided access to the memory of a communicator's ranks.

Every access is complete when it returns, so synchronization calls only order and exclude. Each
method tries the compiled fast path first.
"""

import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from shmem import dispatch
from shmem.abi.window import (
    HAS_COMPARE,
    HAS_ORIGIN,
    HAS_RESULT,
    IS_ATOMIC,
    IS_SINGLE,
    LockType,
    SyncOpcode,
)
from shmem.collectives.team_handle import get_comm
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.mpi4py import constants, errors
from shmem.mpi4py.comm import COMM_SELF, Comm
from shmem.mpi4py.constants import BOTTOM, LOCK_EXCLUSIVE, LOCK_SHARED, MODE_NOCHECK, PROC_NULL
from shmem.mpi4py.errhandler import ErrhandlerHolder, ErrhandlerState
from shmem.mpi4py.errors import ERR_RMA_SYNC, MPIException
from shmem.mpi4py.group import Group, get_pes
from shmem.mpi4py.info import INFO_NULL, Info, parse_info
from shmem.mpi4py.memory import buffer, export_bytes
from shmem.mpi4py.op import NO_OP, REPLACE, SUM, Op
from shmem.mpi4py.request import COMPLETED, Request, make_request
from shmem.mpi4py.window_access import run_access
from shmem.mpi4py.window_heap import HeapWindow
from shmem.rma.operations import FenceOperation
from shmem.rma.window import Window, allocate_shared_bytes
from shmem.scheduling.call_scope import collective_call
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import HeapError

__all__ = ["WIN_NULL", "Alloc_mem", "Free_mem", "Win"]

_ACCUMULATE = HAS_ORIGIN | IS_ATOMIC
_GET_ACCUMULATE = _ACCUMULATE | HAS_RESULT
_FETCH_AND_OP = _GET_ACCUMULATE | IS_SINGLE
_COMPARE_AND_SWAP = _FETCH_AND_OP | HAS_COMPARE
_FLUSH, _FENCE, _LOCK, _UNLOCK, _LOCK_ALL, _UNLOCK_ALL, _POST, _START, _COMPLETE, _WAIT = map(
    int, SyncOpcode
)
_MAX_CACHED_GROUPS = 64


def _parse_size(name: str, value: int, minimum: int, error_class: int) -> int:
    if not minimum <= operator.index(value) < 1 << 55:
        raise MPIException(error_class, f"{name} must be from {minimum} to 2**55 - 1, not {value}")
    return operator.index(value)


def Alloc_mem(size: int, info: Info = INFO_NULL) -> buffer:
    """Return memory that the other ranks of this host can address, once it is in a window."""
    parse_info(info)
    size = _parse_size("Alloc_mem: size", size, 0, errors.ERR_SIZE)
    try:
        return buffer(allocate_shared_bytes(get_current_job(), size))
    except HeapError as error:
        raise MPIException(errors.ERR_NO_MEM, f"Alloc_mem: {error}") from None


def Free_mem(mem: buffer) -> None:
    """Release `mem`. Its memory is reused once no view of it remains."""
    if isinstance(mem, buffer):
        mem.release()


class _WinState(ErrhandlerState):
    def __init__(self, window: Window, flavor: int) -> None:
        super().__init__()
        self.window: Window | None = window  # None once freed
        self.attributes = {
            constants.WIN_BASE: get_address(window.memory) if window.memory.size else 0,
            constants.WIN_SIZE: window.memory.size,
            constants.WIN_DISP_UNIT: window.members[window.rank].unit,
            constants.WIN_CREATE_FLAVOR: flavor,
            constants.WIN_MODEL: constants.WIN_UNIFIED,
        }


class Win(ErrhandlerHolder, error_class=errors.ERR_WIN):
    """A window: a range of memory on each rank of a communicator, which all of them can access."""

    _record: np.ndarray | None = None  # `Window.record`, which a handle's first slow path sets
    _group_ranks: Mapping[object, tuple[int, ...]] = frozendict()  # by the state of a group

    @classmethod
    def _create(
        cls,
        call: str,
        flavor: int,
        disp_unit: int,
        info: Info,
        comm: Comm,
        open_memory: Callable[[Window, int], None],
    ) -> Self:
        team, hints = Comm._check_type("comm", comm).team, parse_info(info)
        unit = _parse_size(f"{call}: disp_unit", disp_unit, 1, errors.ERR_DISP)
        job = get_current_job()
        forbid_capture(call)
        communicator = get_comm(job, team)
        if flavor == constants.WIN_FLAVOR_SHARED and not communicator.shares_memory:
            detail = f"{call}: comm has ranks on several hosts: use Split_type(COMM_TYPE_SHARED)"
            raise comm._make_error(errors.ERR_RMA_SHARED, detail)
        window = (Window if communicator.shares_memory else HeapWindow)(job, communicator, call)
        try:
            open_memory(window, unit)
        except HeapError as error:
            raise comm._make_error(errors.ERR_NO_MEM, f"{call}: {error}") from None
        win = cls._from_state(_WinState(window, flavor))
        win._state.hints, win._record = dict(hints), window.record
        return win

    @classmethod
    @collective_call
    def Create(
        cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        data = export_bytes(bytearray() if memory is None or memory is BOTTOM else memory, True)
        arguments = "Win.Create", constants.WIN_FLAVOR_CREATE, disp_unit, info, comm
        return cls._create(*arguments, lambda window, unit: window.open_existing(data, unit))

    @classmethod
    @collective_call
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        size = _parse_size("Win.Allocate: size", size, 0, errors.ERR_SIZE)
        arguments = "Win.Allocate", constants.WIN_FLAVOR_ALLOCATE, disp_unit, info, comm
        return cls._create(
            *arguments, lambda window, unit: window.open_allocated(size, unit, False)
        )

    @classmethod
    @collective_call
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        size = _parse_size("Win.Allocate_shared: size", size, 0, errors.ERR_SIZE)
        arguments = "Win.Allocate_shared", constants.WIN_FLAVOR_SHARED, disp_unit, info, comm
        return cls._create(*arguments, lambda window, unit: window.open_allocated(size, unit, True))

    def _get_window(self, call: str | None = None) -> Window:
        """Return the open window. `call` names a call that communicates, and so needs the job."""
        window: Window | None = self._get_state().window
        if window is None:
            raise MPIException(errors.ERR_WIN, "the MPI.Win was freed")
        if call:
            window.job.check()
            forbid_capture(call)
        self._record = window.record
        return window

    def _parse_rank(self, call: str, rank: int) -> int:
        size = self._get_window(call).size
        if not 0 <= operator.index(rank) < size and rank != PROC_NULL:
            detail = f"{call}: rank must be from 0 to {size - 1}, not {rank}"
            raise self._make_error(errors.ERR_RANK, detail)
        return operator.index(rank)

    def Free(self) -> None:
        window = self._get_window("Win.Free")
        self._delete_attributes()
        window.close("Win.Free")
        self._state.window = None
        self._release()

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """Return the memory of `rank`, empty if this process cannot address it, and its unit."""
        rank, window = self._parse_rank("Win.Shared_query", rank), self._get_window()
        if rank == PROC_NULL:
            rank = next((rank for rank, each in enumerate(window.members) if each.nbytes), 0)
        return buffer(window.get_memory(rank)), window.members[rank].unit

    def Get_group(self) -> Group:
        return Group._from_pes(self._get_window().ranks)

    def tomemory(self) -> buffer:
        return buffer(self._get_window().memory)

    def __buffer__(self, flags: int) -> memoryview:
        return self._get_window().memory.data

    group = property(Get_group)
    group_size = property(lambda self: self._get_window().size)
    group_rank = property(lambda self: self._get_window().rank)
    flavor = property(lambda self: self.Get_attr(constants.WIN_CREATE_FLAVOR))
    model = property(lambda self: self.Get_attr(constants.WIN_MODEL))

    @property
    def attrs(self) -> tuple[int, ...]:
        keyvals = constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT
        return tuple(map(self.Get_attr, keyvals))

    def _access(self, name: str, key: bytes | None, mode: int, rank: int, *arguments: Any) -> None:
        call = f"Win.{name}"
        if (rank := self._parse_rank(call, rank)) != PROC_NULL:
            try:
                run_access(self._get_window(), call, key, mode, rank, *arguments)
            except MPIException as error:
                if isinstance(error, ValueError):
                    raise
                raise self._make_error(int(error), f"{call}: {error._detail}") from None

    def Put(self, origin: Any, target_rank: int, target: Any = None) -> None:
        key = dispatch.access_window(self._record, HAS_ORIGIN, target_rank, target, REPLACE, origin)
        if key is not True:
            self._access("Put", key, HAS_ORIGIN, target_rank, target, REPLACE, origin)

    def Get(self, origin: Any, target_rank: int, target: Any = None) -> None:
        key = dispatch.access_window(
            self._record, HAS_RESULT, target_rank, target, NO_OP, None, origin
        )
        if key is not True:
            self._access("Get", key, HAS_RESULT, target_rank, target, NO_OP, None, origin)

    def Accumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        key = dispatch.access_window(self._record, _ACCUMULATE, target_rank, target, op, origin)
        if key is not True:
            self._access("Accumulate", key, _ACCUMULATE, target_rank, target, op, origin)

    def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> None:
        mode, rank = _GET_ACCUMULATE, target_rank
        key = dispatch.access_window(self._record, mode, rank, target, op, origin, result)
        if key is not True:
            self._access("Get_accumulate", key, mode, rank, target, op, origin, result)

    def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> None:
        mode, rank = _FETCH_AND_OP, target_rank
        key = dispatch.access_window(self._record, mode, rank, target_disp, op, origin, result)
        if key is not True:
            self._access("Fetch_and_op", key, mode, rank, [target_disp], op, origin, result)

    def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> None:
        mode, rank, disp = _COMPARE_AND_SWAP, target_rank, target_disp
        key = dispatch.access_window(
            self._record, mode, rank, disp, REPLACE, origin, result, compare
        )
        if key is not True:
            self._access(
                "Compare_and_swap", key, mode, rank, [disp], REPLACE, origin, result, compare
            )

    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        self.Put(origin, target_rank, target)
        return make_request(COMPLETED)

    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        self.Get(origin, target_rank, target)
        return make_request(COMPLETED)

    def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        self.Accumulate(origin, target_rank, target, op)
        return make_request(COMPLETED)

    def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        self.Get_accumulate(origin, result, target_rank, target, op)
        return make_request(COMPLETED)

    def Fence(self, assertion: int = 0) -> None:
        """Wait for all ranks. No `assertion` changes that."""
        if (count := dispatch.synchronize_window(self._record, _FENCE, 0)) is not True:
            self._get_window("Win.Fence").fence("Win.Fence", count)

    def _parse_group(self, call: str, group: Group, is_open: bool) -> tuple[int, ...]:
        """Return the ranks of `group` for a new epoch, unless the previous one `is_open`."""
        ranks = self._get_window(call).ranks
        if is_open:
            raise self._make_error(ERR_RMA_SYNC, f"{call}: its previous epoch is still open")
        if outsiders := set(get_pes(group)) - ranks.keys():
            detail = f"{call}: group has PE {min(outsiders)}, which is not in the window"
            raise self._make_error(errors.ERR_GROUP, detail)
        cached = self._group_ranks if len(self._group_ranks) < _MAX_CACHED_GROUPS else {}
        self._group_ranks = {**cached, group._state: tuple(ranks[pe] for pe in get_pes(group))}
        return self._group_ranks[group._state]

    def _get_exposing_window(self, call: str) -> Window:
        if not (window := self._get_window(call)).state.is_exposing:
            raise self._make_error(ERR_RMA_SYNC, f"{call}: no call of Post precedes it")
        return window

    def Post(self, group: Group, assertion: int = 0) -> None:
        ranks = self._group_ranks.get(group._state) if type(group) is Group else None
        if not dispatch.synchronize_window(self._record, _POST, 0, ranks):
            window = self._get_window()
            window.post(self._parse_group("Win.Post", group, window.state.is_exposing))

    def Start(self, group: Group, assertion: int = 0) -> None:
        """Wait until each rank of `group` has called `Post`."""
        ranks = self._group_ranks.get(group._state) if type(group) is Group else None
        if (result := dispatch.synchronize_window(self._record, _START, 0, ranks)) is not True:
            window = self._get_window()
            if result is None:
                window.start(self._parse_group("Win.Start", group, window.state.is_accessing))
            window.await_posts("Win.Start")

    def Complete(self) -> None:
        if not dispatch.synchronize_window(self._record, _COMPLETE, 0):
            if not (window := self._get_window("Win.Complete")).state.is_accessing:
                raise self._make_error(ERR_RMA_SYNC, "Win.Complete: no call of Start precedes it")
            window.complete()

    def Wait(self) -> bool:
        if not dispatch.synchronize_window(self._record, _WAIT, 0):
            self._get_exposing_window("Win.Wait").await_completions("Win.Wait")
        return True

    def Test(self) -> bool:
        window = self._get_exposing_window("Win.Test")
        if window.has_completions():
            return self.Wait()
        if window.job.is_oversubscribed:
            os.sched_yield()
        return False

    def Lock(self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        """Wait for the lock of `rank`, which is granted in the order of requests."""
        ticket = (
            None if assertion else dispatch.synchronize_window(self._record, _LOCK, rank, lock_type)
        )
        if ticket is True:
            return
        if ticket is not None:
            return self._state.window.lock("Win.Lock", operator.index(rank), lock_type, ticket)
        if operator.index(lock_type) not in (LOCK_EXCLUSIVE, LOCK_SHARED):
            detail = f"Win.Lock: lock_type must be LOCK_EXCLUSIVE or LOCK_SHARED, not {lock_type}"
            raise self._make_error(errors.ERR_LOCKTYPE, detail)
        if (rank := self._parse_rank("Win.Lock", rank)) == PROC_NULL:
            return
        window = self._get_window()
        if window.members[rank].lock_type:
            raise self._make_error(
                ERR_RMA_SYNC, f"Win.Lock: this rank has already locked rank {rank}"
            )
        window.lock("Win.Lock", rank, LockType.UNCHECKED if assertion & MODE_NOCHECK else lock_type)

    def Unlock(self, rank: int) -> None:
        if dispatch.synchronize_window(self._record, _UNLOCK, rank):
            return
        if (rank := self._parse_rank("Win.Unlock", rank)) == PROC_NULL:
            return
        if not self._get_window().members[rank].lock_type:
            raise self._make_error(
                ERR_RMA_SYNC, f"Win.Unlock: this rank has not locked rank {rank}"
            )
        self._get_window().unlock(rank)

    def Lock_all(self, assertion: int = 0) -> None:
        ticket = None if assertion else dispatch.synchronize_window(self._record, _LOCK_ALL, 0)
        if ticket is True:
            return
        window, start = self._get_window(), 0
        if ticket is not None:  # for the last rank that it has reached
            start = sum(member.lock_type != LockType.NONE for member in window.members)
            window.lock("Win.Lock_all", start - 1, LOCK_SHARED, ticket)
        for rank in range(start, window.size):
            self.Lock(rank, LOCK_SHARED, assertion)

    def Unlock_all(self) -> None:
        if not dispatch.synchronize_window(self._record, _UNLOCK_ALL, 0):
            for rank in range(self.group_size):
                self.Unlock(rank)

    def Flush(self, rank: int) -> None:
        """Order all earlier accesses, and stores to the window's memory, before later ones."""
        if not dispatch.synchronize_window(self._record, _FLUSH, rank):
            self._parse_rank("Win.Flush", rank)
            FenceOperation().run(self._get_window().job)

    def Flush_all(self) -> None:
        if not dispatch.synchronize_window(self._record, _FLUSH, 0):
            self.Flush(0)

    Flush_local, Flush_local_all, Sync = Flush, Flush_all, Flush_all


WIN_NULL = Win._define("WIN_NULL", None)
errors.add_unsupported(Win, "dynamic windows", "Create_dynamic Attach Detach")
