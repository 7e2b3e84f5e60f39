"""The start of a collective within a program under construction."""

import os
from ctypes import addressof
from dataclasses import dataclass

from shmem.abi.executor import Opcode
from shmem.abi.layout import RuntimeState
from shmem.abi.signature import Signature
from shmem.abi.state import process
from shmem.collectives.algorithms.context import AlgorithmContext, HostServices
from shmem.jit.library import get_core
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.heap import Allocation
from shmem.program.builder import Value
from shmem.scheduling.operation import LoweringContext
from shmem.system.errors import MismatchError


def create_context(
    lowering: LoweringContext, comm: Communicator, signature: Signature, count: Value
) -> AlgorithmContext:
    """Return the context through which an algorithm emits one collective on `comm`."""
    if comm not in lowering.comms:
        lowering.comms.append(comm)
    if lowering.job.tuning.run_ahead_calls:
        lowering.job.background.add(_UnverifiedCalls(lowering.job))
    allocation_count = addressof(process) + RuntimeState.allocation_count.offset
    return lowering.job.transport.select_context_class(AlgorithmContext, comm)(
        lowering.builder,
        lowering.shapes.get(comm, comm.shape),
        signature.pack(),
        count,
        lowering.tags.get(comm, 0),
        HostServices(get_core().copy_cma, os.getpid(), allocation_count),
    )


def complete_synchronizations(job: Job, comm: Communicator) -> None:
    """Wait until all members have made the calls that this PE ran ahead of, and compare them."""
    if comm.state.verified < comm.state.sequence and comm.shares_memory:
        lowering = LoweringContext(job, comms=[comm])
        lowering.builder.emit(Opcode.VERIFY, comm.address, 0, 0, 0)
        lowering.finish().run()


@dataclass(frozen=True)
class _UnverifiedCalls:
    """The resource through which `finalize` reports a mismatch in the last calls."""

    job: Job
    is_busy = False

    def quiesce(self, allocation: Allocation) -> None:
        pass

    def shut_down(self) -> None:
        job = self.job
        for comm in list(job.comms.values()):
            is_unreported = isinstance(job.failure(), MismatchError) and not job.failure_was_raised
            if (is_unreported or not job.has_failed) and not comm.state.issue_lock:
                complete_synchronizations(job, comm)
