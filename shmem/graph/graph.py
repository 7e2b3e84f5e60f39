"""Graphs: operations that are captured once, and replayed as one program."""

import math
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from shmem import dispatch
from shmem.abi.executor import STARTED, CollectiveRegisters
from shmem.abi.signature import Signature
from shmem.collectives.control_exchange import exchange_objects
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.memory.heap import Allocation, Arena
from shmem.memory.intervals import AddressRange
from shmem.memory.reachability import is_internal
from shmem.program.builder import ProgramBuilder
from shmem.program.encoding import disassemble_program
from shmem.program.executable import Executable
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_count, parse_dtype, parse_shape
from shmem.scheduling.call_scope import CommOwner, collective_call
from shmem.scheduling.footprint import Footprint
from shmem.scheduling.operation import LoweringContext, Operation
from shmem.scheduling.ordering import run_in_order
from shmem.scheduling.pending import wait_for_dependencies
from shmem.scheduling.recording import CaptureState, Temporary, forbid_capture
from shmem.scheduling.stream import Stream, get_task_queue, start_cached
from shmem.scheduling.stream_queue import StreamQueue
from shmem.system.errors import CaptureError, MismatchError
lazy from shmem.graph.passes.analysis import find_non_temporal_outputs
lazy from shmem.graph.passes.optimizer import Optimizer
lazy from shmem.graph.passes.printer import GraphPrinter
lazy from shmem.graph.passes.uninitialized import check_temporaries


@contextmanager
def capture(optimize: bool = True) -> Iterator[Graph]:
    """Record this thread's calls in a graph, and run none of them.

    Scalars are frozen now; arrays are read at each replay. `optimize=False` turns the passes off.
    """
    forbid_capture("capture")
    job = get_current_job()
    capture_state = CaptureState(job)
    graph = Graph(capture_state, optimize)
    job.add_fast_path_blockers(1)
    try:
        try:
            recording.state.recording = capture_state
            yield graph
        finally:
            recording.state.recording = None
            try:
                capture_state.release_arrays()
            finally:
                job.add_fast_path_blockers(-1)
        capture_state.check_unrecorded_writes()
        graph._end_capture()
    except BaseException as error:
        graph.close()
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_read_only = isinstance(error, ValueError) and "read-only" in str(error)
        if is_read_only and not is_internal(frame.f_globals.get("__name__")):
            raise CaptureError(
                f"code that is not recorded wrote to an array during the capture ({error}). An "
                "array that a recorded call uses is read-only until the capture ends. Use a "
                "kernel, shmem.copy or shmem.host_call for the write, or move it out."
            ) from error
        raise


def _defer_free(arena: Arena, offsets: list[int]) -> None:
    for offset in offsets:
        arena.defer_free(offset)


class _CallTableEntry:
    """A program's entry in the call table, through which inline graphs are replayed.

    The table may outlive the graph, so the program releases its arrays when this is collected.
    """

    def __init__(self, program: Executable) -> None:
        self.key = object()
        self.call = (self.key, None, None, None, None, None)
        self.program = program
        weakref.finalize(self, program.code.objects.clear).atexit = False


class Graph(CommOwner):
    """The operations that `capture` recorded. A graph keeps its arrays alive."""

    def __init__(self, capture_state: CaptureState, optimize: bool) -> None:
        self._job = capture_state.job
        self._recording: CaptureState | None = capture_state
        self._optimize = optimize
        self._operations: list[Operation] = capture_state.operations
        self._allocations: list[Allocation] = []
        self._comms: list[Communicator] = []
        self._footprint = Footprint()
        self._offsets: list[int] = []  # of the temporaries, in the segment
        self._temporaries: list[AddressRange] = []
        self._owners = capture_state.owners
        self._closed = False
        self._free_count = -1  # of the heap, when `_allocations` were last checked
        self._run_lock = threading.RLock()
        self._pending_counts: dict[StreamQueue, int] = {}
        # From the first replay on:
        self._optimized: list[Operation] | None = None
        self._tags: dict[Communicator, int] = {}
        self._builder: ProgramBuilder | None = None
        self._program: Executable | None = None
        self._profiler: object = None  # that the program reports to
        self._is_inline = False
        self._entry: _CallTableEntry | None = None
        weakref.finalize(self, _defer_free, self._job.arena, self._offsets).atexit = False

    def temporary(self, shape: int | Sequence[int], dtype: Any = float) -> Temporary:
        """Return a buffer for use within this graph. It is undefined at the start of a replay."""
        if self._recording is None or recording.state.recording is not self._recording:
            raise CaptureError("temporaries are made inside their graph's `with` block")
        shape, dtype = parse_shape(shape), parse_dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        arena = self._job.arena
        offset = arena.allocate(nbytes)
        self._offsets.append(offset)
        arena.reserve(offset, nbytes, sharers=len(self._job.local_pes))
        array = np.ndarray(shape, dtype, self._job.segment.buffer, offset)
        self._temporaries.append(AddressRange.of(array))
        self._recording.temporaries.append(array)
        return Temporary(self._recording, array)

    def _end_capture(self) -> None:
        assert self._recording
        if self._temporaries:
            check_temporaries(self._operations, self._recording.temporaries)
        self._allocations = list(self._recording.allocations.values())
        self._comms = list(dict.fromkeys(each.comm for each in self._operations if each.comm))
        self._footprint = Footprint(tuple(self._operations))
        self._recording = None

    def _get_comms(self) -> Sequence[Communicator]:
        return self._comms

    @collective_call
    def replay(self, times: int = 1, stream: Stream | None = None) -> None:
        """Run the graph `times` times: on `stream`, or else before returning."""
        is_eligible = type(times) is int and times == 1
        if is_eligible and self._free_count == self._job.heap.free_count and (entry := self._entry):
            try:  # Ctrl-C can arrive as `acquire` returns, so only the lock knows if it is held
                if self._run_lock.acquire(False) and (
                    dispatch.run_cached(entry.key, None, None, None, None, None, stream)
                    or start_cached(stream, entry.call, None, self._offload)
                ):
                    return
            finally:
                try:  # noqa: SIM105, since Ctrl-C could arrive in `suppress`
                    self._run_lock.release()
                except RuntimeError:
                    pass
        self._replay(times, stream)

    def _offload(self, queue: StreamQueue, program: Executable, *inputs: object) -> None:
        has_started = inputs[-1] == STARTED

        def work() -> None:
            with self._run_lock:
                program.resume() if has_started else self._run(1)

        queue.enqueue_program(program, work, self._allocations, has_started, self._footprint)
        self._pending_counts[queue] = queue.submitted_count

    def _replay(self, times: int, stream: Stream | None) -> None:
        job = self._job
        forbid_capture("Graph.replay")
        self._check_usable()
        times = parse_count("times", times)
        if stream is not None:
            queue = get_task_queue(stream)
            queue.submit(lambda: self._run(times), self._comms, self._allocations, self._footprint)
            self._pending_counts[queue] = queue.submitted_count
        else:
            wait_for_dependencies(job, self._footprint)
            run_in_order(job, self._comms, lambda: self._run(times))
        if (entry := self._entry) and times == 1:
            # The table binds no arrays, so the first input is 0, and the loop runs once.
            dispatch.insert_program(entry.call, entry.program, target_blocks=0, source_blocks=0)

    def _check_open(self) -> None:
        if self._closed or self._recording:
            raise CaptureError("the graph is closed, or its capture did not finish")

    def _check_usable(self) -> None:
        self._job.check()
        self._check_open()
        if self._free_count != self._job.heap.free_count:
            if any(each.is_freed for each in self._allocations):
                raise CaptureError("the graph uses a symmetric array that was freed since capture")
            self._free_count = self._job.heap.free_count

    def _run(self, times: int) -> None:
        with self._run_lock:
            if self._program is None or self._profiler is not self._job.profiler:
                self._program = self._build()
                has_fast_path = self._is_inline and self._profiler is None
                self._entry = _CallTableEntry(self._program) if has_fast_path else None
            if times:
                self._program.run(times)

    def _build(self) -> Executable:
        try:
            if self._optimized is None:
                self._optimized = self._negotiate_operations()
            self._profiler = self._job.profiler
            builder = ProgramBuilder(len(CollectiveRegisters._fields_))
            lowering = LoweringContext(self._job, builder, self._tags)
            lowering.non_temporal = find_non_temporal_outputs(self._job, self._optimized)
            with builder.loop(builder.inputs[0]):
                for operation in self._optimized:
                    lowering.emit(operation)
            self._builder = builder
            return lowering.finish()
        except BaseException as error:
            if self._comms:
                self._job.abort(error)
            raise

    def _create_optimizer(self) -> Optimizer:
        return Optimizer(self._job, self._operations, self._temporaries, self._optimize)

    def _negotiate_operations(self) -> list[Operation]:
        job, optimizer = self._job, self._create_optimizer()

        def exchange(comm: Communicator, value: object) -> list[Any]:
            return exchange_objects(job, comm, Signature("first graph replay"), value)

        for comm in self._comms:
            calls = [each.describe() for each in self._operations if each.comm is comm]
            _check_same_calls(job, comm, exchange(comm, calls))
            self._tags[comm] = int(comm.state.sequence)  # unique to this graph
        operations = optimizer.run(self._comms, exchange)
        for start, stop in optimizer.find_unused(operations):
            job.arena.discard(start - job.segment.address, stop - start)
        self._is_inline = len(self._comms) == 1 and optimizer.is_inline
        return operations

    def explain(self, program: bool = False) -> str:
        """Describe this PE's operations before and after the passes, without communicating.

        `program=True` adds the instructions, which exist once the graph has been replayed.
        """
        self._check_open()
        printer = GraphPrinter(self._job, self._temporaries)
        sections = [printer.format_section("Captured", self._operations)]
        title, final = "After the passes", self._optimized
        if final is None:
            final = self._create_optimizer().run(self._comms, lambda comm, own: [own] * comm.size)
            if any(comm.size > 1 for comm in self._comms):
                title += ", if all PEs allow them at the first replay"
        title = title if self._optimize else "The passes are off"
        sections.append(printer.format_section(title, final))
        if program and self._builder:
            sections.append(f"Program:\n{disassemble_program(self._builder)}")
        elif program:
            sections.append("Program:\n     built at the first replay")
        return "\n".join(sections)

    def close(self) -> None:
        """Release the temporaries and the arrays, once replays on streams are done."""
        job = self._job
        if job.has_failed:  # a replay may still run, so the arrays must last as long as the graph
            self._closed = True
            return
        if not job.has_ended:
            for queue, count in self._pending_counts.items():
                queue.wait_for_tasks("Graph.close", count)
            with self._run_lock:
                self._closed = True
                while self._offsets:
                    job.arena.free(self._offsets.pop())
        self._closed = True
        self._entry = self._optimized = self._builder = self._program = None
        self._operations, self._allocations, self._pending_counts = [], [], {}
        self._footprint = Footprint()
        self._owners.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _check_same_calls(job: Job, comm: Communicator, sequences: Sequence[Sequence[str]]) -> None:
    for pe, sequence in zip(comm.members, sequences, strict=True):
        calls = zip_longest(sequences[0], sequence, fillvalue="missing")
        for index, (first, other) in enumerate(calls):
            if first != other:
                job.fail(
                    MismatchError(
                        f"the PEs replay different graphs: collective {index} is {first} on PE "
                        f"{comm.members[0]} but {other} on PE {pe}. Capture the same "
                        "collectives in the same order on every PE."
                    )
                )
