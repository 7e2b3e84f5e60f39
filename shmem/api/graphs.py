"""Streams, graphs, and the local operations that run on either."""

from collections.abc import Callable
from ctypes import addressof
from typing import Any

from shmem import dispatch
from shmem.abi.executor import CollectiveRegisters
from shmem.abi.layout import CommState
from shmem.graph.graph import Graph, capture
from shmem.job.job import Job, JobLocal
from shmem.job.lifecycle import get_current_job
from shmem.program.builder import ProgramBuilder
from shmem.program.executable import Executable
from shmem.scheduling import recording
from shmem.scheduling.operands import (
    Operand,
    check_capacity,
    check_same_dtype,
    make_copy_operations,
    parse_operand,
)
from shmem.scheduling.operation import Copy, HostCall, LoweringContext
from shmem.scheduling.recording import Temporary
from shmem.scheduling.stream import Event, Stream, submit_operations

__all__ = ["Event", "Graph", "Stream", "Temporary", "capture", "copy", "host_call"]

# Beyond this many strided elements, the extra copy costs more than the slow path.
_MAX_PACKED_ELEMENTS = 8192


def copy(target: Operand, source: Operand, stream: Stream | None = None) -> None:
    """Copy `source` to `target` within this PE, in logical order. The arrays may overlap."""
    if dispatch.run_cached(Copy, target, source, None, None, None, stream):
        return
    job = get_current_job()
    key = (Copy, target, source, None, None, None)
    target = parse_operand(job, target, "copy: target", written=True)
    source = parse_operand(job, source, "copy: source")
    check_same_dtype("copy", target, source)
    check_capacity("copy", "target", target, source.size)
    submit_operations(job, make_copy_operations(target, source), stream)
    if stream is None and not recording.state.recording:
        program, comm_state = _copy_program.get(job)
        dispatch.insert_program(
            key,
            program,
            comm=addressof(comm_state),
            itemsize=source.itemsize,
            target_blocks=1,
            source_blocks=1,
            max_packed=_MAX_PACKED_ELEMENTS,
        )


def _build_copy_program(job: Job) -> tuple[Executable, CommState]:
    """Return the fast path's program, and a `CommState` that limits it to one thread at a time."""
    lowering = LoweringContext(job, ProgramBuilder(len(CollectiveRegisters._fields_)))
    target, source, nbytes, *_ = lowering.builder.inputs
    lowering.builder.copy(target, source, nbytes, nbytes * len(job.local_pes))
    comm_state = CommState()
    lowering.builder.keep_alive(comm_state)
    return lowering.finish(), comm_state


_copy_program = JobLocal(_build_copy_program)


def host_call(function: Callable[..., object], *args: Any, stream: Stream | None = None) -> None:
    """Run `function(*args)` on `stream` or in a graph. A `Temporary` is passed as an array."""
    job = get_current_job()
    if not callable(function):
        raise TypeError(f"host_call: function must be callable, not {type(function).__name__}")
    arguments = [arg.get_recorded_array() if isinstance(arg, Temporary) else arg for arg in args]
    submit_operations(job, [HostCall(function, tuple(arguments))], stream)
