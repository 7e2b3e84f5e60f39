"""The job that this process belongs to: its memory, communicators and transport."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from ctypes import addressof, memset, sizeof
from typing import Any

from shmem.abi.layout import LINE_PAIR, PeState, RuntimeState, SegmentLayout, SyncHeader
from shmem.abi.state import process
from shmem.job.communicator import Communicator
from shmem.job.peer_monitor import PeerMonitor
from shmem.job.profiler import Profiler
from shmem.job.status import AsyncResource, Atomics, JobStatus
from shmem.job.transport import Transport
from shmem.job.tuning import Tuning
from shmem.job.wait_monitor import WaitMonitor
from shmem.memory.heap import Allocation, Arena, Heap
from shmem.system.interrupts import defer_signals
from shmem.system.settings import Settings
from shmem.system.thread_states import has_other_user_threads
from shmem.system.topology import read_cache_topology

# About 20 microseconds of polling.
_SPIN_COUNT = 1000

_active_job: Job | None = None


def get_active_job() -> Job | None:
    """Return the job between `init` and `finalize`, even if it has failed."""
    return _active_job


class Job(JobStatus):
    def __init__(
        self,
        pe: int,
        layout: SegmentLayout,
        transport: Transport[Job],
        settings: Settings,
        atomics: Atomics,
    ) -> None:
        segment, pids, usable_cores, self.own_cores = transport.session
        super().__init__(pe, layout, segment, settings, atomics)
        self.transport = transport
        self.local_pes = pids.keys()  # the PEs of this host, including this PE
        self.is_oversubscribed = len(pids) > usable_cores
        n_cores = usable_cores if len(pids) == self.n_pes else None
        self.tuning = Tuning.choose(settings, self.n_pes, n_cores, read_cache_topology())
        self.addresses = range(segment.address, segment.address + layout.segment_size)
        self.heap = Heap(segment, layout, pe, self.states)
        self.arena = Arena(segment, layout, pe)
        self.world = self.host = self._make_predefined_comm(range(self.n_pes), name=0)
        if not self.world.shares_memory:
            self.host = self._make_predefined_comm(list(pids), name=1)
        self.comms = {comm.address: comm for comm in (self.world, self.host)}
        self.opened_comm_counts: Counter[int] = Counter()
        self.background_task_count = 0  # tasks submitted since the start of the job
        self.reference_count = 1  # the start, and each later `init` that awaits its `finalize`
        self.profiler: Profiler | None = None  # set only while profiling is enabled
        self._profiling_lock = threading.Lock()
        self._locals: dict[object, Any] = {}  # see `JobLocal`
        self._locals_lock = threading.RLock()
        self.monitor = WaitMonitor(self, transport)
        self._peer_monitor = PeerMonitor(self, self.monitor, pids, usable_cores)

    def _make_predefined_comm(self, members: Sequence[int], name: int) -> Communicator:
        """Create a communicator at the same offset in every arena, so without any exchange."""
        nbytes = self.tuning.comm_bytes
        own_offset = self.arena.allocate(nbytes)
        self.arena.reserve(own_offset, nbytes)
        offsets = {pe: own_offset + (pe - self.pe) * self.layout.stride for pe in members}
        return self.make_comm(members, list(offsets.values()), name)

    def set_profiling(self, on: bool) -> None:
        """Start or stop profiling, which disables the fast paths since they record no frames."""
        profiler = job_profiler.get(self) if on else None
        with self._profiling_lock:
            if self.profiler is not profiler:
                self.profiler = profiler
                process.profiler = profiler.address if profiler else 0
                self.add_fast_path_blockers(1 if on else -1)

    def activate(self) -> None:
        global _active_job
        process.my_pe, process.n_pes = self.pe, self.n_pes
        process.segment_start, process.segment_end = self.addresses.start, self.addresses.stop
        process.failure_reporter = addressof(self._state)
        process.doorbell = self.doorbell(self.pe)
        process.spin_count = 0 if self.is_oversubscribed else _SPIN_COUNT
        process.streaming_bytes = self.tuning.streaming_bytes
        process.remote_streaming_bytes = self.tuning.remote_streaming_bytes
        process.heap_start = self.addresses.start + self.layout.heap(0)
        process.freed_ranges = self.heap.quarantine.table.ctypes.data
        process.stride = self.layout.stride
        process.allocation_type = id(Allocation)
        bounds = [-1, *self.transport.replicated_pes, self.n_pes]
        process.local_pe_start = max(pe for pe in bounds if pe < self.pe) + 1
        process.local_pe_stop = min(pe for pe in bounds if pe > self.pe)
        process.spans_hosts = self.transport.needs_atomic_lock
        process.is_cma_denied = 0  # an earlier denial may have been due to a dead peer
        try:
            self.transport.start(self)  # first: other threads use the active job without a lock
        finally:
            self.add_fast_path_blockers(-1)
            _active_job = self

    def add_fast_path_blockers(self, change: int) -> None:
        self.atomics.fetch_add(addressof(process) + RuntimeState.fast_path_blockers.offset, change)

    def make_comm(
        self,
        members: Sequence[int],
        offsets: Sequence[int],
        name: int,
        tuning: Tuning | None = None,
    ) -> Communicator:
        heap_start = self.addresses.start + self.layout.heap(self.pe)
        return Communicator(
            members,
            members.index(self.pe),
            [self.segment.address + offset for offset in offsets],
            [self.doorbell(pe) for pe in members],
            self.addresses,
            range(heap_start, heap_start + self.layout.heap_size),
            tuning or self.tuning,
            name,
            shares_memory=self.transport.replicated_pes.isdisjoint(members),
        )

    def clear_headers(self, comm_offset: int) -> None:
        start = self.segment.address + comm_offset + LINE_PAIR
        memset(start, 0, self.tuning.tile_offset - LINE_PAIR)
        if self.transport.replicated_pes:
            memset(start + self.tuning.replicated_staging_bytes, 0, sizeof(SyncHeader))

    def finalize_locally(self) -> None:
        """Finalize without a barrier. The segment stays mapped while arrays refer to it."""
        try:
            self._shut_down_background()
            self.transport.quiesce()
            if self.has_failed and has_other_user_threads():
                self.monitor.wait_for_failed_calls()
        finally:
            with defer_signals():
                self._mark_finalized_and_close()

    def _shut_down_background(self) -> None:
        """Shut down all resources, busy streams first: their tasks may use or create others."""
        done: set[AsyncResource] = set()
        first_error = None
        while True:
            try:
                if not (remaining := self.background - done):
                    break
                work = max(remaining, key=_get_shutdown_priority)
                try:
                    work.shut_down()
                except Exception, SystemExit:
                    done.add(work)
                    raise
                done.add(work)
            except BaseException as error:  # in a failed job, the retry returns immediately
                first_error = first_error or error
                self.abort(error)
        if first_error:
            raise first_error

    def _mark_finalized_and_close(self) -> None:
        if self.has_ended:  # a signal handler called `finalize` during `finalize`
            return
        self.atomics.exchange(addressof(self.states[self.pe]) + PeState.finalized.offset, 1)
        self.detach_from_job()
        self._peer_monitor.stop()
        self.segment.close()

    def detach_from_job(self) -> None:
        """End the job in this process without notifying the peers."""
        global _active_job
        self.has_ended = True
        self.add_fast_path_blockers(1)
        _active_job = None

    def detach_after_fork(self) -> None:
        self.detach_from_job()
        self._profiling_lock = threading.Lock()  # its holder may not exist here
        self.set_profiling(on=False)


class JobLocal[T]:
    """State of a higher layer that exists once per job. `create` runs at the first `get`."""

    def __init__(self, create: Callable[[Job], T]) -> None:
        self._create = create

    def get(self, job: Job) -> T:
        if self not in job._locals:
            # An interrupt could leave `create` with a thread registered but not started.
            with job._locals_lock, defer_signals():
                if self not in job._locals:
                    job._locals[self] = self._create(job)
        value: T = job._locals[self]
        return value


job_profiler = JobLocal(lambda job: Profiler(job.pe, job.settings.trace_buffer))


def _get_shutdown_priority(work: AsyncResource) -> tuple[bool, bool]:
    return work.is_busy, getattr(work, "shuts_down_first", False)
