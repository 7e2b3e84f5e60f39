"""The handles of prepared collectives, and their queue. See `native.dispatch.rounds`."""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import addressof
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from shmem import dispatch
from shmem.abi.persistent import (
    ALL_ROUNDS,
    HANDLE_SLOTS,
    NO_ROUNDS,
    QueueState,
    RoundState,
)
from shmem.abi.signature import Signature
from shmem.abi.state import process
from shmem.abi.tuning import MAX_INLINE_BYTES
from shmem.collectives.algorithms.registry import BARRIER
from shmem.collectives.operations import CollectiveOperation
from shmem.compute.operations import HostKernel
from shmem.dispatch import get_round_library
from shmem.jit.library import get_core
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.heap import Allocation
from shmem.persistent.rounds import PersistentSpec, build_loop_program, build_round_program
from shmem.program.executable import Executable
from shmem.scheduling import recording
from shmem.scheduling.call_scope import count_argument_errors
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.frameless import arg, fast_path
from shmem.scheduling.operation import Operation
from shmem.scheduling.ordering import issue_call, run_in_order
from shmem.scheduling.pending import Dependency, DependencyQuery, pending_work
from shmem.scheduling.recording import find_allocations, forbid_capture
from shmem.scheduling.task_queue import TaskQueue
from shmem.scheduling.wait import advance_counter, wait_for
from shmem.system.error_scope import call_on_error
from shmem.teams.communicators import close_comm

_MIN_ROUND_BYTES = 4096  # equivalent to the fixed cost of a round
_CHECKED = True  # the last argument of an entry point, once Python has checked the queue

type Arrays = tuple[np.ndarray, ...]


class RoundPlan(NamedTuple):
    """The part of a handle that does not depend on the addresses of its arrays."""

    queue: PersistentQueue
    state: bytes  # a RoundState
    program: Executable
    spec: PersistentSpec


def _skip_frame(entry_name: str, *operands: object) -> Any:
    return fast_path(entry_name, arg.self, *operands, get_self_type=lambda: Handle)


class Handle:
    """One prepared collective."""

    __slots__ = HANDLE_SLOTS

    def __init__(self, plan: RoundPlan, arrays: Arrays) -> None:
        self._arrays, self._plan, self._state = arrays, plan, bytearray(plan.state)

    @property
    def id(self) -> int:
        """0, 1, ... in the order of preparing."""
        return int(self._rounds.id)

    @_skip_frame("commit_round")
    def commit(self) -> None:
        """Release one more round: its source is ready, and its target may be written."""
        if self._record("commit", self.commit, 1):
            return
        self._plan.queue.check("Handle.commit", needs_open=True)
        if not get_round_library().commit_round(self, _CHECKED):
            raise ValueError(f"all {self._rounds.repeat} rounds of handle {self.id} are committed")

    @_skip_frame("wait_round")
    def wait(self) -> None:
        """Block until one more round is done than at the last `wait`."""
        if self._record("wait", self.wait, -1):
            return
        queue, rounds = self._plan.queue, self._rounds
        queue.check("Handle.wait")
        if (round_count := rounds.waited + 1) > self._committed:
            raise ValueError(
                f"handle {self.id} has {self._committed - rounds.start} rounds committed and all "
                "were waited for, so this wait would never end"
            )
        self._wait_until(round_count)
        rounds.waited = max(rounds.waited, round_count)

    def query(self) -> int:
        """Return the number of rounds done since the handle was prepared or restarted."""
        count: int | None = dispatch.query_rounds(self)
        if count is None:
            self._plan.queue.check("Handle.query")
            count = get_round_library().query_rounds(self, _CHECKED)
        return count

    @_skip_frame("enqueue_rounds", arg.commit)
    def restart(self, commit: bool = False) -> None:
        """Wait for the last round, and prepare the same rounds again, at the end of the queue.

        All members restart their handles in the same order. `commit=True` commits all rounds.
        """
        queue, rounds = self._plan.queue, self._rounds
        with count_argument_errors(*queue.get_comms(rounds)):
            commit = bool(commit)
            if self._record("restart", partial(self.restart, commit), rounds.repeat * commit):
                return
            queue.check("Handle.restart", needs_open=True)
            if self._has_uncommitted:
                raise ValueError(
                    f"Handle.restart: only {rounds.committed - rounds.start} of the "
                    f"{rounds.repeat} rounds of handle {self.id} are committed"
                )
            self._wait_until(rounds.limit)
            queue.enqueue(self, commit)

    @property
    def _rounds(self) -> RoundState:
        return RoundState.from_buffer(self._state)

    @property
    def _address(self) -> int:
        """The address of `_rounds`, and so of its `done`."""
        return addressof(self._rounds)

    @property
    def _committed(self) -> int:
        return int(min(self._rounds.committed, self._rounds.limit))

    @property
    def _has_uncommitted(self) -> bool:
        return bool(self._rounds.committed < self._rounds.limit)

    def _get_pending_rounds(self) -> range:
        """Return the indices of the rounds that are committed and not done."""
        start = self._rounds.start
        return range(get_core().load(self._address) - start, self._committed - start)

    def _get_operations(self, rounds: range) -> Sequence[Operation]:
        return self._plan.spec.get_operations(self._arrays, rounds)

    def _wait_until(self, round_count: int) -> None:
        queue = self._plan.queue
        if self._rounds.done < round_count and (blocker := queue.find_blocker(self)):
            raise ValueError(
                f"handle {self.id} runs after handle {blocker.id}, which has uncommitted "
                "rounds, so this wait would never end"
            )
        queue.wait_until(self, round_count)

    def _find_dependency(self, conflicts: Callable[[Footprint], bool]) -> Dependency | None:
        """Return a wait for the last pending round that `conflicts`, if there is one.

        It does not wait for later rounds, which peers may not have committed.
        """
        rounds, queue = self._get_pending_rounds(), self._plan.queue

        def is_independent_from(index: int) -> bool:
            return not conflicts(Footprint(self._get_operations(rounds[index:])))

        if not rounds or is_independent_from(0):
            return None
        queue.check_committed(self, queue.find_blocker(self))
        count = bisect_left(range(len(rounds)), True, key=is_independent_from)
        return partial(queue.wait_until, self, self._rounds.start + rounds.start + count)

    def _record(self, name: str, call: Callable[[], None], unawaited_change: int) -> bool:
        """Make `call` a step of the graph that this thread captures. Return False without one."""
        if (capture := recording.state.recording) is None:
            return False
        if capture.job is not self._plan.queue.job:
            self._plan.queue.check_failure()  # its job has ended
        accesses = self._get_operations(range(self._rounds.repeat))
        reads = [array for each in accesses for array in each.reads]
        writes = [array for each in accesses for array in each.writes]
        step = HostKernel(reads, writes, name=f"handle {self.id}.{name}", call=call)
        capture.record_async(step, self._wait_for_conflicts, unawaited_change)
        return True

    def _wait_for_conflicts(self, footprint: Footprint) -> None:
        if dependency := self._find_dependency(footprint.shares_data_with):
            dependency()


class PersistentQueue(TaskQueue[Handle]):
    allows_collectives = False

    def __init__(self, job: Job, comm: Communicator) -> None:
        super().__init__(job, "queue")
        self._run_rounds = get_round_library().run_rounds
        self._comm = comm
        self._programs: dict[Hashable, Executable] = {}
        self._methods = self.tasks.append, self.tasks.popleft, self.wake, Job.abort
        self._state = state = QueueState(comm=comm.address, job=id(job))
        state.append, state.popleft, state.wake, state.abort = map(id, self._methods)
        state.failure_reporter = process.failure_reporter
        state.is_notified = addressof(self._is_notified)
        self._pending_work = pending_work.get(job)
        self.start()
        self._pending_work.sources.add(self)

    @property
    def _is_closed(self) -> bool:
        return not self._state.failure_reporter

    def get_comms(self, rounds: RoundState) -> list[Communicator]:
        return [self._comm] if rounds.is_collective else []

    def check(self, call: str, needs_open: bool = False) -> None:
        forbid_capture(call)
        if self.job.has_ended or self.job.has_failed:
            self._abandon()
            self.check_failure()
        if needs_open and self._is_closed:
            raise ValueError("the queue is closed")

    def _get_first(self) -> Handle | None:
        try:
            return self.tasks[0]
        except IndexError:
            return None

    def _abandon(self) -> None:
        """In a failed job, peers must not trust a round that no thread will finish."""
        handle = None if self.job.has_ended else self._get_first()
        if handle and self._state.has_started and (failure := self.job.failure()):
            handle._plan.program.handle_error(failure)

    def find_blocker(self, handle: Handle) -> Handle | None:
        """Return the first handle before `handle` that has uncommitted rounds."""
        handles = self.tasks.copy()
        earlier = takewhile(lambda each: each is not handle, handles if handle in handles else ())
        return next((each for each in earlier if each._has_uncommitted), None)

    def make_plan(self, spec: PersistentSpec, repeat: int, commit: bool) -> RoundPlan:
        job, comm, nbytes = self.job, self._comm, spec.nbytes
        max_round_bytes = MAX_INLINE_BYTES // (repeat if commit else 1)
        is_small = nbytes is not None and max(nbytes, _MIN_ROUND_BYTES) <= max_round_bytes
        is_inline = is_small and comm.shares_memory and not job.profiler
        program = self._get_program(spec, is_inline)
        state = RoundState(
            queue=addressof(self._state),
            context=program.context_address,
            repeat=repeat,
            is_inline=is_inline,
            is_collective=bool(program.comms),
            binds_arrays=spec.binds_arrays,
            # Peers index a source by their own stride.
            identity=hash((comm.shape.variant(0), repeat, spec.stride)),
            n_inputs=len(spec.inputs),
        )
        for index, value in enumerate(spec.inputs):
            setattr(state, f"input_{index}", value)
        return RoundPlan(self, bytes(state), program, spec)

    def _get_program(self, spec: PersistentSpec, is_inline: bool) -> Executable:
        key = spec.key, is_inline
        is_shared = spec.key is not None and not self.job.profiler  # profiles name the handle
        if is_shared and (program := self._programs.get(key)):
            return program
        if is_inline:
            program = build_round_program(self.job, self._comm, spec)
        else:
            program = build_loop_program(self.job, self._comm, spec, self._state.handle_count)
        if is_shared:
            self._programs[key] = program
        return program

    def prepare(self, plan: RoundPlan, arrays: Arrays, commit: bool) -> Handle:
        handle = Handle(plan, arrays)
        issue_call(self.job, [self._comm], lambda tickets: self.enqueue(handle, bool(commit)))
        return handle

    def enqueue(self, handle: Handle, commit: bool) -> None:
        self.job.background_task_count += 1
        if not get_round_library().enqueue_rounds(handle, commit, _CHECKED):
            raise ValueError(
                f"Handle.restart: an array of handle {handle.id} was freed, or another thread "
                "has restarted it"
            )

    def _run_pending(self) -> None:
        state = self._state
        while state.is_pending:
            self.job.check()
            self._run_rounds(addressof(state), ALL_ROUNDS, 0)
            handle = self._get_first()
            if handle is None or (rounds := handle._rounds).is_inline:
                return
            # `close` may have retired it. No other thread runs between this test and the store.
            if addressof(rounds) != state.first:
                continue
            state.is_running = True
            self._comm.state.call_argument_errors = rounds.argument_errors
            inputs = array("q", bytes(rounds)[RoundState.variant.offset :])[: 1 + rounds.n_inputs]
            handle._plan.program.run(handle._address, *inputs)
            state.is_running = False

    def wait_until(self, handle: Handle, round_count: int) -> None:
        """Wait until the count of `handle` reaches `round_count`, which is committed."""
        self._run_rounds(addressof(self._state), handle._address, round_count)
        if get_core().load(handle._address) < round_count:
            try:
                call, condition = f"handle {handle.id}.wait", get_round_library().yield_until
                wait_for(self.job, call, [], condition, handle._address, round_count, 0)
            finally:
                self.check("Handle.wait")

    def quiesce(self, allocation: Allocation) -> None:
        for handle in reversed(self.tasks.copy()):
            arrays = handle._arrays if handle._rounds.done < handle._rounds.limit else ()
            if any(used is allocation for used in find_allocations(self.job, arrays)):
                blocker = self.find_blocker(handle)
                self.check_committed(
                    handle, blocker or (handle if handle._has_uncommitted else None)
                )
                return self.wait_until(handle, handle._committed)

    def check_committed(self, handle: Handle, blocker: Handle | None) -> None:
        if blocker:
            raise ValueError(
                f"the array is in use by handle {handle.id}, which waits for a commit: commit the "
                f"rounds of handle {blocker.id} or close the queue first"
            )

    def find_first_wait(self) -> int:
        return sys.maxsize  # no round waits for a signal

    def find_dependencies(self, query: DependencyQuery) -> Iterator[Dependency]:
        conflicts = partial(query.depends_on_data, sequence=0)
        for handle in reversed(self.tasks.copy()):
            rounds = handle._rounds
            is_own = query.thread_id in (rounds.preparing_thread, rounds.committing_thread)
            if is_own and (dependency := handle._find_dependency(conflicts)):
                yield dependency
                return

    def _cancel_uncommitted(self) -> None:
        self._state.failure_reporter = 0
        for handle in self.tasks.copy():
            if (rounds := handle._rounds).committed < rounds.limit:
                rounds.limit = rounds.committed
                # Ends the program's wait for a commit.
                advance_counter(self.job, handle._address + RoundState.committed.offset)

    def close(self) -> None:
        """Close collectively, which detects members that committed different round counts."""
        if self._is_closed:
            return
        job, comm = self.job, self._comm
        with call_on_error(job.abort):
            self._cancel_uncommitted()
            self.check("CommQueue.close")
            for handle in self.tasks.copy():
                self.wait_until(handle, handle._committed)
            barrier = CollectiveOperation(BARRIER, comm, Signature("close queue"))
            self.shut_down()
            run_in_order(job, [comm], lambda: barrier.run(job))
        close_comm(job, comm)

    def shut_down(self) -> None:
        self._cancel_uncommitted()
        try:
            if not (self.job.has_failed or self.job.has_ended):
                self._run_rounds(addressof(self._state), NO_ROUNDS, 0)
            super().shut_down()
        finally:
            self._abandon()
            self._state.is_stopped = True
            if not self.job.has_ended:
                self._run_rounds(addressof(self._state), NO_ROUNDS, 0)  # clears `is_pending`
        self.job.background.discard(self)
        self._pending_work.sources.discard(self)
