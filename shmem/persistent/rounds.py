"""The programs of prepared collectives.

An inline handle's program is one round, which any thread may run. Any other handle's is a loop
that waits for each commit, so the queue's thread needs no GIL between the first and last round.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shmem.abi.persistent import RoundState
from shmem.abi.signature import Signature
from shmem.collectives.algorithms.context import AlgorithmContext
from shmem.collectives.lowering import create_context
from shmem.collectives.program_cache import build_program
from shmem.dispatch import get_round_library
from shmem.jit.library import get_core
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.program.builder import Label, ProgramBuilder, Value
from shmem.program.executable import Executable, WaitInfo
from shmem.scheduling.operation import LoweringContext, Operation


@dataclass
class RoundContext:
    """One round, under construction."""

    lowering: LoweringContext
    comm: Communicator
    index: Value
    variant: Value
    inputs: Sequence[Value]

    def create_context(self, signature: Signature, count: Value) -> AlgorithmContext:
        context = create_context(self.lowering, self.comm, signature, count)
        context.set_variant(self.variant)
        return context


class PersistentSpec(NamedTuple):
    """What a handle does in each round."""

    emit: Callable[[RoundContext], None]
    # Handles with equal keys share a program, and differ only in its inputs. None shares nothing.
    key: Hashable = None
    inputs: Sequence[int] = ()
    owners: object = None  # of the memory at the addresses among the inputs
    binds_arrays: bool = False  # see RoundState
    stride: int = 0
    nbytes: int | None = None  # that a round reads and writes here. None if it calls Python
    # Returns what a range of rounds reads and writes of a handle's arrays.
    get_operations: Callable[[Sequence[np.ndarray], range], Sequence[Operation]] = lambda *_: ()


def build_round_program(job: Job, comm: Communicator, spec: PersistentSpec) -> Executable:
    """Build a program whose inputs are the round index, the variant and `spec.inputs`."""

    def emit(lowering: LoweringContext, inputs: Sequence[Value]) -> None:
        spec.emit(RoundContext(lowering, comm, inputs[0], inputs[1], inputs[2:]))

    return build_program(job, comm, ("round", spec.key), 2 + len(spec.inputs), emit)


def build_loop_program(
    job: Job, comm: Communicator, spec: PersistentSpec, handle_id: int
) -> Executable:
    """Build a program whose inputs are the `RoundState` address, the variant and `spec.inputs`."""
    lowering, end = LoweringContext(job, ProgramBuilder(2 + len(spec.inputs))), Label()
    builder, wait_info = lowering.builder, WaitInfo("a queue's wait for a commit", [])
    rounds, variant, *inputs = builder.inputs
    start, limit = builder.load(rounds + RoundState.start.offset), rounds + RoundState.limit.offset
    with builder.loop(builder.load(limit) - start) as index:
        round_count, committed = start + index + 1, rounds + RoundState.committed.offset
        builder.wait(wait_info, get_round_library().yield_until, committed, round_count, 0)
        builder.jump_if_less(builder.load(limit), round_count, end)
        with lowering.profile_region(f"round(handle={handle_id})"):
            spec.emit(RoundContext(lowering, comm, index, variant, inputs))
        done = rounds + RoundState.done.offset
        builder.call(get_core().add_and_ring, done, 1, job.doorbell(job.pe))
    builder.bind_label(end)
    return lowering.finish()
