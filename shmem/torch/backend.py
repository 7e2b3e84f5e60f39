"""The CPU backend of one process group. Torch's dispatcher calls its methods by name."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, autograd
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Backend, ErrorType, FakeWork
from torch.autograd import profiler
from torch.utils._pytree import tree_leaves

import shmem
from shmem.job.lifecycle import get_current_job
from shmem.torch import calls, rendezvous
from shmem.torch.monitored_barrier import run_monitored_barrier
from shmem.torch.tensors import StorageGuard, view_as_bytes
from shmem.torch.work import MessageWork, Work, WorkQueue, poll_until

NAME = "shmem"

_NO_TIMEOUT = timedelta()  # an unset one is negative
_OPTION_TYPES = frozenset(value for name, value in vars(c10d).items() if name.endswith("Options"))
# Of every synchronous collective. Torch's own class for completed work never calls into Python.
_COMPLETED = FakeWork()
# How long `abort` waits for a blocked call on another thread to raise, in seconds.
_ABORT_TIMEOUT = 5.0


def _to_seconds(timeout: timedelta) -> float | None:
    return timeout.total_seconds() if timeout > _NO_TIMEOUT else None


def _make_method(prepare: Callable[..., calls.Call], event: str) -> Callable[..., dist.Work]:
    """Make a method that runs the call that `prepare` returns, now or in the background.

    `event` is its name in torch's profiler.
    """
    argument_count = prepare.__code__.co_argcount - 1

    def method(self: ProcessGroupShmem, *arguments: Any, **keywords: Any) -> dist.Work:
        if len(arguments) != argument_count or type(options := arguments[-1]) not in _OPTION_TYPES:
            # A short form, which torch's binding completes and passes back to this method.
            return getattr(Backend, prepare.__name__)(self, *arguments, **keywords)
        try:
            outputs, function, operands = prepare(self.team, *arguments)
        except TypeError, ValueError:
            self._work_queue.drain()
            shmem.count_rejection(self.team)
            raise
        self._sequence_number += 1
        if options.timeout > _NO_TIMEOUT:
            function = partial(self._run_with_timeout, options.timeout, function)
        if profiler._is_profiler_enabled:
            inputs = arguments[:-1][:2][-1:]  # they follow the outputs, unless those are the same
            function = partial(_run_profiled, _start_event(event, inputs), function)
        if options.asyncOp:
            return self._work_queue.submit(outputs, function, operands, StorageGuard(arguments))
        self._run_blocking(function, operands)
        return _COMPLETED

    return method


def _start_event(name: str, inputs: object) -> Callable[[], None]:
    """Start an event in torch's profiler, and return the function that ends it on any thread."""
    handle = autograd._record_function_with_args_enter(f"{NAME}:{name}", *tree_leaves(inputs))
    return partial(autograd._record_function_with_args_exit, handle)


def _run_profiled(
    end_event: Callable[[], None], function: Callable[..., object], *operands: object
) -> None:
    try:
        function(*operands)
    finally:
        end_event()


class ProcessGroupShmem(Backend):
    """`team` is the `shmem.Team` of the group's ranks."""

    supports_splitting = True

    def __init__(
        self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, len(ranks))
        self._ranks = ranks
        self._options = Backend.Options(NAME, timeout)
        self._options.global_ranks_in_group = ranks
        self.team = rendezvous.create_team(store, ranks, rank, _to_seconds(timeout))
        self._job = get_current_job()
        self._work_queue = WorkQueue(self._job)
        self._sequence_number = 0
        self._blocked_thread: int | None = None  # in a synchronous collective

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Backend.Options:
        return self._options

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0, so there is nothing to agree on."""

    def _enable_collectives_timing(self) -> None:
        """Accepted without effect, as by Gloo."""

    def get_error(self) -> ErrorType:
        return ErrorType.COMM_ERROR if self._job.has_failed else ErrorType.SUCCESS

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self.team.set_timeout(_to_seconds(timeout))

    _set_default_timeout = set_timeout

    def split(
        self, store: dist.Store, ranks: list[int], options: Backend.Options
    ) -> ProcessGroupShmem | None:
        if self.rank() not in ranks:
            return None
        global_ranks = [self._ranks[rank] for rank in ranks]
        return ProcessGroupShmem(store, global_ranks, ranks.index(self.rank()), options._timeout)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """With `device_id=`, torch calls this outside a new group. Only members make a team."""

    def shutdown(self) -> None:
        self._work_queue.shut_down()
        rendezvous.destroy_team(self.team)

    def abort(self) -> None:
        """Shut down without waiting for other ranks. If a call is incomplete, the job fails."""
        resources = [each for each in list(self._job.background) if type(each) is not WorkQueue]
        if self._blocked_thread or any(each.is_busy for each in (self._work_queue, *resources)):
            self._job.abort(shmem.ShmemError("the process group was aborted"))
            poll_until(lambda: self._blocked_thread in (None, get_ident()), _ABORT_TIMEOUT)
        self.shutdown()

    def _run_blocking(self, function: Callable[..., object], operands: Sequence[object]) -> None:
        try:
            self._blocked_thread = get_ident()
            if self._work_queue.tasks:
                self._work_queue.drain()
            function(*operands)
        finally:
            self._blocked_thread = None

    def _run_with_timeout(
        self, timeout: timedelta, function: Callable[..., object], *operands: object
    ) -> None:
        self.team.set_timeout(timeout.total_seconds())
        try:
            function(*operands)
        finally:
            if not self._job.has_failed:
                self.team.set_timeout(_to_seconds(self._options._timeout))

    allreduce = _make_method(calls.allreduce, "all_reduce")
    allreduce_coalesced = _make_method(calls.allreduce_coalesced, "all_reduce")
    reduce = _make_method(calls.reduce, "reduce")
    broadcast = _make_method(calls.broadcast, "broadcast")
    allgather = _make_method(calls.allgather, "all_gather")
    allgather_coalesced = _make_method(calls.allgather_coalesced, "all_gather")
    all_gather_single = _make_method(calls.all_gather_single, "all_gather")
    all_gather_single_coalesced = _make_method(calls.all_gather_single_coalesced, "all_gather")
    reduce_scatter = _make_method(calls.reduce_scatter, "reduce_scatter")
    reduce_scatter_single = _make_method(calls.reduce_scatter_single, "reduce_scatter")
    reduce_scatter_single_coalesced = _make_method(
        calls.reduce_scatter_single_coalesced, "reduce_scatter"
    )
    gather = _make_method(calls.gather, "gather")
    gather_single = _make_method(calls.gather_single, "gather")
    scatter = _make_method(calls.scatter, "scatter")
    alltoall = _make_method(calls.alltoall, "all_to_all")
    all_to_all_single = _make_method(calls.all_to_all_single, "all_to_all")
    barrier = _make_method(calls.barrier, "barrier")

    def monitored_barrier(self, options: Any, wait_all_ranks: bool) -> None:
        timeout = options.timeout if options.timeout >= _NO_TIMEOUT else self._options._timeout
        operands = self.team, timeout.total_seconds(), wait_all_ranks
        self._run_blocking(run_monitored_barrier, operands)

    def _start_message(
        self, start: Callable[..., shmem.Request], event: str, tensors: list[Tensor], *peer: Any
    ) -> Work:
        request = start(view_as_bytes(calls.get_only_item(tensors)), *peer, self.team)
        end_event = _start_event(event, tensors) if profiler._is_profiler_enabled else None
        return MessageWork(tensors, request, end_event)

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._start_message(shmem.isend, "send", tensors, rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._start_message(shmem.irecv, "recv", tensors, rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._start_message(shmem.irecv, "recvAnySource", tensors, None, tag)
