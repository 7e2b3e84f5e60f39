"""The slow path of the variable-count collectives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import dispatch
from shmem.abi.signature import Signature
from shmem.collectives.algorithms.counts import CountField
from shmem.collectives.operations import AlltoallvOperation, CountArrays
from shmem.collectives.team_handle import TeamHandle, get_comm
from shmem.collectives.validation import Counts, check_memory_order, get_row_bytes, parse_counts
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.memory.aliasing import may_alias
from shmem.memory.foreign import is_foreign
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.operands import Buffer, ContiguousBuffers, check_capacity, parse_operand
from shmem.scheduling.operation import Operation
from shmem.scheduling.stream import Stream, submit_operations


def _make_operations(
    call: str,
    comm: Communicator,
    target: np.ndarray,
    source: np.ndarray,
    counts: CountArrays,
    root: int | None = None,
) -> tuple[AlltoallvOperation, list[Operation]]:
    nbytes = get_row_bytes(call, target, source)
    buffers = ContiguousBuffers()
    source = buffers.source(source, source.size).reshape(source.shape)
    target = buffers.target(target, target.size, writes_all=False).reshape(target.shape)
    if may_alias(target, source):
        source = buffers.make_private_copy(source)
    received = np.zeros(comm.size, np.int64)
    signature = Signature(call, source.dtype, root=root)
    operation = AlltoallvOperation(comm, signature, target, source, nbytes, counts, received)
    return operation, buffers.wrap_operations(operation)


def _cache_program(job: Job, key: dispatch.Key, operation: AlltoallvOperation) -> None:
    program, table = operation.get_eager_program(job)
    dispatch.insert_program(
        key,
        program,
        copy_counts=table.values[CountField.RECV_COUNTS].copy,
        itemsize=operation.source.itemsize,
        target_blocks=1,
        source_blocks=1,
        table=table.get_address(CountField.SEND_COUNTS),
        count_mask=table.field_mask,
    )


def exchange_rows(
    call: str,
    target: Any,
    source: Any,
    root: int | None,
    team: TeamHandle | None,
    stream: Stream | None,
    send_counts: Counts | None,
    recv_counts: Counts | None,
    send_displs: Counts | None,
    recv_displs: Counts | None,
) -> np.ndarray:
    """Run an `alltoallv` under the name `call`, and return the receive counts."""
    omitted = (recv_counts is None) + 2 * (send_displs is None) + 4 * (recv_displs is None)
    received: np.ndarray | None = dispatch.run_alltoallv(
        call, target, source, omitted, root, team, stream,
        send_counts, recv_counts, send_displs, recv_displs,
    )  # fmt: skip
    if received is not None:
        return received
    counts = send_counts, recv_counts, send_displs, recv_displs
    return _issue_alltoallv((call, target, source, omitted, root, team), counts, stream)


def _issue_alltoallv(key: Any, counts: Sequence[Any], stream: Stream | None) -> np.ndarray:
    call, target, source, _, root, team = key
    job = get_current_job()
    comm = get_comm(job, team)
    target = parse_operand(job, target, f"{call}: target", written=True)
    source = parse_operand(job, source, f"{call}: source")
    parsed_counts = parse_counts(job, call, comm, counts)
    operation, operations = _make_operations(call, comm, target, source, parsed_counts, root)
    is_eager = stream is None and not recording.state.recording
    if not is_eager and not any(isinstance(each, Buffer) or is_foreign(each) for each in counts):
        operation.make_table().check_arguments(len(target), len(source))
    submit_operations(job, operations, stream)
    if is_eager:
        _cache_program(job, key, operation)
    return operation.received


def issue_collect(
    job: Job, comm: Communicator, key: dispatch.Key, size: int | None, stream: Stream | None
) -> None:
    """Run the `collect` whose arrays are in `key`."""
    target = parse_operand(job, key[1], "collect: target", written=True)
    source = parse_operand(job, key[2], "collect: source")
    count = source.size if size is None else parse_count("collect: size", size)
    # With several PEs, `size` does not determine how much of `target` is written.
    check_memory_order("collect", target, source, count if comm.size == 1 else None, comm.size)
    check_capacity("collect", "source", source, count)
    check_capacity("collect", "target", target, count)
    buffers = ContiguousBuffers()
    flat_target = buffers.target(target, target.size, writes_all=False)
    counts = {
        CountField.SEND_COUNTS: np.full(comm.size, count, np.int64),
        CountField.SEND_DISPLS: np.zeros(comm.size, np.int64),
    }
    flat_source = buffers.source(source, count)
    operation, operations = _make_operations("collect", comm, flat_target, flat_source, counts)
    submit_operations(job, buffers.wrap_operations(*operations), stream)
    if stream is None and not recording.state.recording:
        _cache_program(job, key, operation)
