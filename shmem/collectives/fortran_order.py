"""Element-wise collectives on Fortran-order arrays, without transposing them.

Elements are paired in logical order. If all members pass Fortran-order arrays of one shape,
pairing in memory order gives the same result. The fast path finds that out with one more
synchronization. A member on the slow path takes no part in it, and then all transpose.
"""

from collections.abc import Sequence

import numpy as np

from shmem import dispatch
from shmem.abi.tuning import MIN_FORTRAN_PATH_BYTES
from shmem.collectives.algorithms.registry import ALL_BLOCKS
from shmem.collectives.lowering import create_context
from shmem.collectives.operations import CollectiveOperation
from shmem.collectives.program_cache import INPUT_COUNT, build_program
from shmem.job.job import Job
from shmem.program.builder import Value
from shmem.program.executable import Executable
from shmem.scheduling.operation import LoweringContext


def get_fortran_fields(
    job: Job, call: CollectiveOperation, program: Executable, source: np.ndarray | None
) -> dict[str, int]:
    """Return fields for the binder of `program`. `source` is the array that the user passed."""
    collective, comm = call.collective, call.comm
    if (
        source is None
        or ALL_BLOCKS in (collective.target, collective.source)
        or not comm.shares_memory
    ):
        return {}
    # A member that runs ahead would not notice the negotiation.
    min_bytes = job.tuning.staging + 1 if job.tuning.run_ahead_calls else MIN_FORTRAN_PATH_BYTES

    def emit(lowering: LoweringContext, inputs: Sequence[Value]) -> None:
        result_address, layout, nbytes, *_ = inputs
        create_context(lowering, comm, call.signature, nbytes).negotiate(layout, result_address)

    if np.isfortran(source) and not program.negotiation:  # the table keeps only `program` alive
        key = get_fortran_fields, call.signature
        program.negotiation = build_program(job, comm, key, INPUT_COUNT, emit)
        dispatch.clear_cache()
    negotiation = program.negotiation.context_address if program.negotiation else 0
    return {"min_fortran_bytes": min_bytes, "negotiation": negotiation}
