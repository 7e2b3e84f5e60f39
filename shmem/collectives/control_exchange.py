"""Internal allgathers of control data. The caller holds the order ticket of `comm`."""

import pickle
from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shmem.abi.layout import WORD
from shmem.abi.signature import Signature
from shmem.collectives.algorithms.allgather import emit_allgather
from shmem.collectives.algorithms.context import CollectiveArguments
from shmem.collectives.algorithms.counts import CountField
from shmem.collectives.lowering import create_context
from shmem.collectives.operations import AlltoallvOperation
from shmem.collectives.program_cache import get_cached_program
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.program.builder import Value
from shmem.program.executable import Executable
from shmem.scheduling.operation import LoweringContext


def _build_exchange(job: Job, comm: Communicator, signature: Signature, nbytes: int) -> Executable:
    def emit(lowering: LoweringContext, inputs: Sequence[Value]) -> None:
        target, source, count, *_ = inputs
        context = create_context(lowering, comm, signature, count)
        emit_allgather(context, CollectiveArguments(target, source, nbytes, nbytes))

    return get_cached_program(job, comm, (exchange_words, signature, nbytes), emit)


def exchange_words(
    job: Job, comm: Communicator, signature: Signature, count: int, *words: int
) -> list[int]:
    """Return all members' `words`, concatenated. All must pass the same `signature` and `count`."""
    nbytes, gathered = WORD * len(words), array("q", words) * comm.size
    start = gathered.buffer_info()[0]
    program = comm.programs.get((exchange_words, signature, nbytes))
    program = program or _build_exchange(job, comm, signature, nbytes)
    program.run(start, start + nbytes * comm.rank, count)
    return gathered.tolist()


def exchange_objects(
    job: Job, comm: Communicator, signature: Signature, value: object
) -> list[Any]:
    """Return a copy of every member's `value`."""
    data = pickle.dumps(value)
    sizes = exchange_words(job, comm, signature, 0, len(data))
    gathered = np.empty(sum(sizes), np.uint8)
    counts = {
        CountField.SEND_COUNTS: np.full(comm.size, len(data)),
        CountField.RECV_COUNTS: np.array(sizes),
        CountField.SEND_DISPLS: np.zeros(comm.size, np.int64),
    }
    source = np.frombuffer(data, np.uint8)
    AlltoallvOperation(comm, signature, gathered, source, 1, counts, np.empty(comm.size)).run(job)
    extents = pairwise(accumulate(sizes, initial=0))
    return [pickle.loads(gathered.data[start:stop]) for start, stop in extents]
