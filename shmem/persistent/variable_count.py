"""The rounds of a prepared alltoallv."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem.abi.signature import Signature
from shmem.collectives.algorithms.alltoallv import emit_alltoallv
from shmem.collectives.algorithms.context import CollectiveArguments
from shmem.collectives.algorithms.counts import CountField, CountTable
from shmem.collectives.validation import get_row_bytes, parse_counts
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.addresses import get_address
from shmem.persistent.operands import Tiling, check_aliasing, make_tiled_spec
from shmem.persistent.rounds import PersistentSpec, RoundContext


def make_alltoallv_spec(
    job: Job,
    comm: Communicator,
    target: np.ndarray,
    source: np.ndarray,
    counts: Sequence[Any],
    repeat: int,
    skip_local_copy: bool,
) -> PersistentSpec:
    """Validate `counts`, which has one entry per `CountField`, and return the spec of a handle."""
    row_bytes = get_row_bytes("alltoallv", target, source)
    check_aliasing("alltoallv", target, source, None)
    if counts[CountField.RECV_COUNTS] is None:
        raise TypeError("a prepared alltoallv needs recv_counts")
    identity = "alltoallv", comm.members, comm.rank
    table = CountTable(*identity, parse_counts(job, "alltoallv", comm, counts))
    table.check_arguments(len(target), len(source), repeat)
    table.fill_displacements(repeat)
    signature = Signature("alltoallv", source.dtype)

    def emit(round: RoundContext) -> None:
        target, source, row_bytes, values, target_rows, source_rows = round.inputs
        # Handles share the program, so each round copies its handle's counts to this table.
        shared = CountTable(*identity, dict(zip(CountField, table.values, strict=True)))
        round.lowering.builder.keep_alive(shared)
        round.lowering.builder.copy(get_address(shared.values), values, shared.values.nbytes)
        arguments = CollectiveArguments(target, source, row_bytes, 0, skip_own=skip_local_copy)
        context = round.create_context(signature, row_bytes)
        emit_alltoallv(context, arguments, shared, target_rows, source_rows, round.index)

    def get_blocks(displs: CountField, counts: CountField) -> list[tuple[int, int]]:
        elements = table.values[[displs, counts]] * math.prod(source.shape[1:])
        return list(zip(*elements.tolist(), strict=True))

    written = get_blocks(CountField.RECV_DISPLS, CountField.RECV_COUNTS)
    if skip_local_copy:
        del written[comm.rank]
    tiling = Tiling(written, get_blocks(CountField.SEND_DISPLS, CountField.SEND_COUNTS))
    inputs = row_bytes, get_address(table.values), len(target), len(source)
    base_spec = PersistentSpec(emit, (signature, skip_local_copy), inputs, table)
    return make_tiled_spec(base_spec, tiling, target, source)
