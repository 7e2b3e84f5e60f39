"""The slow path of fixed-count collectives: validation, submission and program caching."""

import sys
from typing import Any

from shmem import dispatch
from shmem.abi.signature import Signature
from shmem.collectives.algorithms.registry import EXCLUSIVE_SCAN, Collective
from shmem.collectives.fortran_order import get_fortran_fields
from shmem.collectives.operations import CollectiveOperation
from shmem.collectives.team_handle import TeamHandle, get_comm
from shmem.collectives.validation import parse_operator
from shmem.jit.reductions import get_identity
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import may_alias
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.operands import (
    ContiguousBuffers,
    check_capacity,
    check_same_dtype,
    parse_operand,
    parse_pe,
)
from shmem.scheduling.ordering import is_nested_comm
from shmem.scheduling.stream import Stream, start_cached, submit_operations


def issue_collective(
    collective: Collective,
    target: Any,
    source: Any,
    op: Any,
    root: Any,
    team: TeamHandle | None,
    stream: Stream | None,
    size: int | None = None,
) -> None:
    """Run `collective` with blocks of `size` elements; by default, inferred from `source`."""
    key = (collective, target, source, op, root, team)
    if start_cached(stream, key, size):
        return
    name = collective.name
    job = get_current_job()
    comm = get_comm(job, team)
    root = parse_pe(f"{name}: root", root, comm.size) if collective.is_rooted else None
    target_blocks, source_blocks = collective.get_block_counts(comm.size, comm.rank == root)
    target = parse_operand(job, target, f"{name}: target", written=True) if target_blocks else None
    source = parse_operand(job, source, f"{name}: source") if source_blocks else None
    if target_blocks and source_blocks:
        check_same_dtype(name, target, source)

    count, dtype = 0, None
    if source_blocks or target_blocks:
        role, array = ("source", source) if source_blocks else ("target", target)
        dtype, block_count = array.dtype, source_blocks or 1
        if size is None and array.size % block_count:
            raise ValueError(
                f"{name}: {role} has {array.size} elements, which do not divide into a block for "
                f"each of {block_count} PEs"
            )
        count = array.size // block_count if size is None else parse_count(f"{name}: size", size)
    if collective.is_reduction and dtype is not None:
        op = parse_operator(op, dtype)
        if collective is EXCLUSIVE_SCAN:
            get_identity(dtype, op)
    itemsize = 0 if dtype is None else dtype.itemsize

    buffers, unpacked_source = ContiguousBuffers(), source
    if source_blocks:
        check_capacity(name, "source", source, count * source_blocks)
        source = buffers.source(source, count * source_blocks)
    if target_blocks:
        check_capacity(name, "target", target, count * target_blocks)
        target = buffers.target(target, count * target_blocks)
    own_block = collective.get_in_place_offset(comm.rank)
    if target_blocks and source_blocks and may_alias(target, source):
        offset = get_address(source) - get_address(target)
        if not (collective.allows_in_place and offset == own_block * count * itemsize):
            source = buffers.make_private_copy(source)

    signature = Signature(name, dtype, op, root)
    operation = CollectiveOperation(collective, comm, signature, target, source, count * itemsize)
    submit_operations(job, buffers.wrap_operations(operation), stream)

    if not recording.state.recording:
        program = operation.get_eager_program(job)
        fortran_fields: Any = get_fortran_fields(job, operation, program, unpacked_source)
        dispatch.insert_program(
            key,
            program,
            itemsize=itemsize,
            target_blocks=target_blocks,
            source_blocks=source_blocks,
            allows_in_place=collective.allows_in_place,
            own_block=own_block,
            max_packed=sys.maxsize,
            is_nested=is_nested_comm(job, comm),
            **fortran_fields,
        )
