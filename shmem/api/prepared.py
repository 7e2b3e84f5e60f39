"""`CommQueue`: collectives that are prepared once and run round by round in the background."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self

import numpy as np

from shmem import dispatch
from shmem.abi.signature import Signature
from shmem.api.teams import Team
from shmem.collectives.algorithms.registry import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    REDUCE_SCATTER,
    Collective,
)
from shmem.collectives.team_handle import get_comm
from shmem.collectives.validation import Counts, parse_operator
from shmem.compute.call_cache import create_owner
from shmem.compute.repeater import cache_value
from shmem.job.communicator import Communicator
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import may_alias
from shmem.persistent.fixed_count import get_fixed_count_binder
from shmem.persistent.operands import make_batch_spec
from shmem.persistent.queue import Handle, PersistentQueue
from shmem.persistent.variable_count import make_alltoallv_spec
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.call_scope import CommOwner, collective_call
from shmem.scheduling.operands import check_same_dtype, parse_operand, parse_pe
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.recording import forbid_capture
from shmem.system.error_scope import call_on_error
from shmem.system.errors import ShmemError
from shmem.teams.communicators import split_comm

__all__ = ["CommQueue", "Handle"]


class CommQueue(CommOwner):
    """A queue that runs prepared collectives in order. Opening and closing it are collective.

    With `count` c and `stride` S, round k moves the c elements at offset k * c of each block, and
    blocks start S apart. `stride=0` means c * `repeat`. `commit=True` commits all rounds at once.
    """

    @collective_call
    def __init__(self, team: Team | None = None) -> None:
        job = get_current_job()
        parent = get_comm(job, team)
        forbid_capture("CommQueue")
        ranks, signature = range(parent.size), Signature("open queue")
        comm = run_in_order(job, [parent], lambda: split_comm(job, parent, ranks, signature))
        assert comm
        self._job, self._owner = job, create_owner()
        with call_on_error(job.abort):  # the other members have opened the queue
            self._queue = PersistentQueue(job, comm)
        self._comm = comm

    def _get_comms(self) -> Sequence[Communicator] | None:
        return [self._comm] if hasattr(self, "_comm") else None  # unset if `__init__` raised

    def close(self) -> None:
        """Wait for the committed rounds, and discard the others."""
        forbid_capture("CommQueue.close")
        self._queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif self._job.has_failed or not isinstance(error, Exception):
            self._job.abort(error)
            self._queue.shut_down()
        else:
            # If only this PE raised, `close` fails the job. Propagate the root cause instead.
            with suppress(ShmemError):
                self.close()

    @collective_call
    def allgather(
        self,
        target: np.ndarray,
        source: np.ndarray,
        count: int,
        stride: int = 0,
        repeat: int = 1,
        commit: bool = False,
        skip_local_copy: bool = False,
    ) -> Handle:
        """Prepare to copy PE i's `source[k*c]` to every PE's `target[i*S + k*c]`."""
        return self._prepare(
            ALLGATHER, target, source, count, stride, None, repeat, commit, skip_local_copy
        )

    @collective_call
    def alltoall(
        self,
        target: np.ndarray,
        source: np.ndarray,
        count: int,
        stride: int = 0,
        repeat: int = 1,
        commit: bool = False,
        skip_local_copy: bool = False,
    ) -> Handle:
        """Prepare to copy PE i's `source[j*S + k*c]` to PE j's `target[i*S + k*c]`."""
        return self._prepare(
            ALLTOALL, target, source, count, stride, None, repeat, commit, skip_local_copy
        )

    @collective_call
    def allreduce(
        self,
        target: np.ndarray,
        source: np.ndarray,
        count: int,
        op: str = "sum",
        repeat: int = 1,
        commit: bool = False,
    ) -> Handle:
        """Prepare to reduce every PE's `source[k*c]` into every PE's `target[k*c]`."""
        return self._prepare(ALLREDUCE, target, source, count, 0, op, repeat, commit)

    @collective_call
    def reduce_scatter(
        self,
        target: np.ndarray,
        source: np.ndarray,
        count: int,
        op: str = "sum",
        stride: int = 0,
        repeat: int = 1,
        commit: bool = False,
    ) -> Handle:
        """Prepare to reduce every PE's `source[j*S + k*c]` into PE j's `target[k*c]`."""
        return self._prepare(REDUCE_SCATTER, target, source, count, stride, op, repeat, commit)

    def _check_operands(
        self, name: str, target: object, source: object, repeat: int
    ) -> tuple[np.ndarray, np.ndarray, int]:
        self._queue.check(f"CommQueue.{name}", needs_open=True)
        target = parse_operand(self._job, target, f"{name}: target", written=True)
        source = parse_operand(self._job, source, f"{name}: source")
        check_same_dtype(name, target, source)
        return target, source, parse_count("CommQueue: repeat", repeat, minimum=1)

    def _prepare(
        self,
        collective: Collective,
        target: np.ndarray,
        source: np.ndarray,
        count: int,
        stride: int,
        op: str | None,
        repeat: int,
        commit: bool,
        skip_local_copy: bool = False,
    ) -> Handle:
        name = collective.name
        result = dispatch.prepare_cached(
            Handle,
            self._owner,
            target,
            source,
            commit,
            name,
            count,
            stride,
            op,
            repeat,
            skip_local_copy,
        )
        if type(result) is Handle:
            return result
        call = target, source, commit, name, count, stride, op, repeat, skip_local_copy
        comm, queue = self._comm, self._queue
        target, source, repeat = self._check_operands(name, target, source, repeat)
        count = parse_count("CommQueue: count", count)
        stride = parse_count("CommQueue: stride", stride)
        if collective.is_reduction and type(op) is not str:  # `op` may be unhashable
            op = parse_operator(op, source.dtype)
        options = op, count, stride, repeat, bool(skip_local_copy)
        bind = get_fixed_count_binder(collective, source.dtype, *options, comm.rank, comm.size)
        plan = queue.make_plan(bind(target, source), repeat, commit)
        # The key does not tell how far apart two overlapping arrays start.
        is_offset = may_alias(target, source) and get_address(target) != get_address(source)
        if plan.spec.binds_arrays and not is_offset:
            cache_value(result, call, plan, plan.state)
        return queue.prepare(plan, (target, source), commit)

    @collective_call
    def alltoallv(
        self,
        target: np.ndarray,
        source: np.ndarray,
        send_counts: Counts,
        recv_counts: Counts,
        send_displs: Counts | None = None,
        recv_displs: Counts | None = None,
        repeat: int = 1,
        commit: bool = False,
        skip_local_copy: bool = False,
    ) -> Handle:
        """Prepare an `alltoallv` whose round k moves the blocks k counts past the displacements.

        The counts are read now. Default displacements are `repeat` times the exclusive prefix sums.
        """
        target, source, repeat = self._check_operands("alltoallv", target, source, repeat)
        counts = (send_counts, recv_counts, send_displs, recv_displs)
        spec = make_alltoallv_spec(
            self._job, self._comm, target, source, counts, repeat, skip_local_copy
        )
        plan = self._queue.make_plan(spec, repeat, commit)
        return self._queue.prepare(plan, (target, source), commit)

    def batch_write(
        self, writes: Iterable[tuple[np.ndarray, np.ndarray, int]], commit: bool = False
    ) -> Handle:
        """Prepare one round of one-sided `(target, source, pe)` writes. Not collective.

        Each `target` is symmetric, and `pe` is numbered within the queue's team.
        """
        self._queue.check("CommQueue.batch_write", needs_open=True)
        checked = []
        for target, source, member in writes:
            target, source, _ = self._check_operands("batch_write", target, source, 1)
            pe = self._comm.members[parse_pe("batch_write: pe", member, self._comm.size)]
            checked.append((target, source, pe))
        plan = self._queue.make_plan(make_batch_spec(self._job, checked), 1, commit)
        arrays = tuple(array for write in checked for array in write[:2])
        return self._queue.prepare(plan, arrays, commit)
