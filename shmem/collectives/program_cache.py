"""The program cache of each communicator, and templates shared by those of equal size and rank.

Building a program takes a thousand times as long as running it, and teams and queues may be
short-lived. A template takes the addresses in registers, so a new communicator only sets those.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from shmem.abi.executor import CollectiveRegisters
from shmem.job.communicator import Communicator
from shmem.job.job import Job, JobLocal
from shmem.program.builder import ProgramBuilder, Value
from shmem.program.executable import EncodedProgram, Executable
from shmem.scheduling.operation import LoweringContext

INPUT_COUNT = len(CollectiveRegisters._fields_)
_MAX_ENTRIES = 512
_templates = JobLocal(lambda job: dict[Hashable, EncodedProgram]())

type Emitter = Callable[[LoweringContext, Sequence[Value]], None]


def _insert_bounded[Cached](cache: dict[Hashable, Cached], key: Hashable, value: Cached) -> Cached:
    """Clear `cache` if full and insert `value`. If another thread was first, return its entry."""
    if len(cache) >= _MAX_ENTRIES:
        cache.clear()
    return cache.setdefault(key, value)


def build_program(
    job: Job, comm: Communicator, key: Hashable, n_inputs: int, emit: Emitter
) -> Executable:
    """Build a program from `emit`. Equal values of `key` must imply equal instructions."""
    if comm is job.world or not comm.shares_memory:  # fixed addresses save a few instructions
        lowering = LoweringContext(job, ProgramBuilder(n_inputs))
        emit(lowering, lowering.builder.inputs)
        return lowering.finish()

    shape, templates = comm.shape, _templates.get(job)
    addresses = (shape.state, *shape.payloads, *shape.swap_buffers)
    key = key, comm.size, comm.rank, shape.tuning.tile
    if (code := templates.get(key)) is None:
        builder = ProgramBuilder(n_inputs + len(addresses))
        state, *buffers = builder.inputs[n_inputs:]
        shape = replace(
            shape, state=state, payloads=buffers[: comm.size], swap_buffers=buffers[comm.size :]
        )
        lowering = LoweringContext(job, builder, shapes={comm: shape})
        emit(lowering, builder.inputs[:n_inputs])
        code = lowering.finish().code
        if not code.objects:  # two communicators must not share mutable state
            _insert_bounded(templates, key, code)
    registers = code.registers[:]
    for index, address in enumerate(addresses, n_inputs):
        registers[index] = address
    return Executable(job, replace(code, registers=registers), [comm])


def get_or_build[Cached](comm: Communicator, key: Hashable, build: Callable[[], Cached]) -> Cached:
    """Return the entry for `key` in the program cache of `comm`, calling `build` on a miss."""
    cached: Cached | None = comm.programs.get(key)
    return _insert_bounded(comm.programs, key, build()) if cached is None else cached


def get_cached_program(job: Job, comm: Communicator, key: Hashable, emit: Emitter) -> Executable:
    return get_or_build(comm, key, lambda: build_program(job, comm, key, INPUT_COUNT, emit))
