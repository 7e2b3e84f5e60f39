"""The operations of one collective call, and the packing of its buffers into flat byte arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from shmem.abi.signature import Signature
from shmem.api.extension import scratch
from shmem.collectives.algorithms.counts import CountField
from shmem.collectives.algorithms.registry import Collective
from shmem.collectives.operations import AlltoallvOperation, CollectiveOperation
from shmem.collectives.team_handle import get_comm
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.memory.addresses import get_address
from shmem.memory.aliasing import may_alias
from shmem.mpi4py.comm_base import CommBase
from shmem.mpi4py.constants import IN_PLACE
from shmem.mpi4py.errors import ERR_ROOT
from shmem.mpi4py.memory import ADDRESS_SPACE, BYTE_DTYPE
from shmem.mpi4py.packing import Buffer
from shmem.scheduling.operation import Copy, LoweringContext, Operation
from shmem.scheduling.recording import forbid_capture

# From this size, packed data is worth placing where peers can read it in place.
_SHARED_SCRATCH_BYTES = 64 << 10
NO_BYTES = np.empty(0, BYTE_DTYPE)

type Blocks = Sequence[Sequence[Buffer]]  # for each rank, the buffers that make up its block
type _LocatedBlocks = tuple[np.ndarray, list[int], list[int]]  # an array, sizes and offsets


@dataclass(frozen=True, eq=False)
class Call:
    """One form of an MPI collective, such as Iallreduce."""

    name: str
    build: Callable[[Plan, Any, Any], None]  # takes `sendbuf` and `recvbuf`
    pattern: Collective  # who sends to whom; for a fixed count, also the algorithm


@dataclass(eq=False)
class Packing(Operation):
    """A copy between `buffer` and its packed form."""

    buffer: Buffer
    packed: np.ndarray
    unpacks: bool

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return (self.packed if self.unpacks else self.buffer.get_span(),)

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return (self.buffer.get_span() if self.unpacks else self.packed,)

    def describe(self) -> str:
        return f"{'unpack' if self.unpacks else 'pack'}({len(self.packed)} bytes)"

    def emit(self, lowering: LoweringContext) -> None:
        lowering.builder.call(partial(self.run, lowering.job))

    def run(self, job: Job) -> None:
        (self.buffer.unpack if self.unpacks else self.buffer.pack)(self.packed)


def is_in_place(spec: object) -> bool:
    return spec is None or spec is IN_PLACE


class Plan:
    """Collects the operations of a call, which pack the data each time that they run."""

    def __init__(self, comm: CommBase, call: Call, op: Any, root: Any) -> None:
        self.handle, self.call, self.op = comm, call, op
        team, self.job = comm.team, get_current_job()
        self.comm = get_comm(self.job, team)
        forbid_capture(call.name)
        if call.pattern.is_rooted:
            root = comm._parse_rank(f"{call.name}: root", root, ERR_ROOT)
        self.root, self.is_root = root, root == self.comm.rank
        self._operations: list[Operation] = []
        self._unpacking: list[Operation] = []
        self.arrays: list[np.ndarray] = []  # the memory of the user's buffers
        self.scratch: list[np.ndarray] = []
        # If the fast path can repeat the call: the operation, and the fields of its MpiBinder.
        self.cache_entry: tuple[Any, dict[str, Any]] | None = None

    @property
    def operations(self) -> list[Operation]:
        return self._operations + self._unpacking

    def add(self, operation: Operation) -> None:
        self._operations.append(operation)

    def add_copy(self, target: np.ndarray, source: np.ndarray) -> np.ndarray:
        self._operations.append(Copy(target, source, is_staging=True))
        return target

    def make_private_copy(self, data: np.ndarray) -> np.ndarray:
        return self.add_copy(self._allocate(len(data)), data)

    def access(self, buffer: Buffer, reads: bool = True, writes: bool = False) -> np.ndarray:
        """Return the packed form of `buffer`, which is unpacked at the end if the call `writes`."""
        self.arrays.append(buffer.memory)
        if buffer.array is not None:
            return buffer.array.view(BYTE_DTYPE)
        packed = self._allocate(buffer.nbytes)
        if reads:
            self._operations.append(Packing(buffer, packed, unpacks=False))
        if writes:
            self._unpacking.append(Packing(buffer, packed, unpacks=True))
        return packed

    def access_pairs(self, buffer: Buffer, reads: bool = True, writes: bool = False) -> np.ndarray:
        """As `access`, but with the padding of each pair, which the last one may lack."""
        self.arrays.append(buffer.memory)
        span, nbytes = buffer.get_span(), buffer.count * buffer.datatype.extent
        if len(span) == nbytes:
            return span
        padded = np.zeros(nbytes, BYTE_DTYPE)
        if reads:
            self.add_copy(padded[: len(span)], span)
        if writes:
            self._unpacking.append(Copy(span, padded[: len(span)], is_staging=True))
        return padded

    def add_collective(
        self,
        collective: Collective,
        target: np.ndarray | None,
        source: np.ndarray | None,
        nbytes: int,
        dtype: np.dtype | None = None,
        operator: str | None = None,
    ) -> CollectiveOperation:
        """Add a fixed-count collective with blocks of `nbytes`. The arrays may overlap."""
        if target is not None and source is not None and may_alias(target, source):
            offset = collective.get_in_place_offset(self.comm.rank) * nbytes
            is_own_block = get_address(source) - get_address(target) == offset
            if not (collective.allows_in_place and is_own_block):
                source = self.make_private_copy(source)
        signature = Signature(self.call.name, dtype, operator, self.root)
        operation = CollectiveOperation(collective, self.comm, signature, target, source, nbytes)
        self._operations.append(operation)
        return operation

    def add_exchange(self, received: Blocks, sent: Blocks) -> AlltoallvOperation:
        """Add a variable-count collective. The blocks that are sent may be anywhere."""
        self.arrays += [buffer.memory for block in (*received, *sent) for buffer in block]
        target, recv_counts, recv_displs = _locate_blocks(received) or self._stage_blocks(
            received, unpacks=True
        )
        located = _locate_blocks(sent)
        if not located or may_alias(target, located[0]):
            located = self._stage_blocks(sent, unpacks=False)
        source, send_counts, send_displs = located
        rows = np.array([send_counts, recv_counts, send_displs, recv_displs], np.int64)
        counts = dict(zip(CountField, rows, strict=True))
        signature = Signature(self.call.name, root=self.root)
        operation = AlltoallvOperation(
            self.comm, signature, target, source, 1, counts, rows[1].copy()
        )
        self._operations.append(operation)
        return operation

    def _stage_blocks(self, blocks: Blocks, unpacks: bool) -> _LocatedBlocks:
        """Place `blocks` in scratch memory, in order. One that all ranks get is packed once."""
        repeat = len(blocks) if all(block is blocks[0] for block in blocks) else 1
        blocks = blocks[: len(blocks) // repeat]
        counts = [sum(buffer.nbytes for buffer in block) for block in blocks]
        *starts, total = accumulate(counts, initial=0)
        packed, start = self._allocate(total), 0
        operations = self._unpacking if unpacks else self._operations
        for block in blocks:
            for buffer in block:
                if buffer.nbytes:
                    operations.append(Packing(buffer, packed[start:][: buffer.nbytes], unpacks))
                    start += buffer.nbytes
        return packed, counts * repeat, starts * repeat

    def allocate_private(self, nbytes: int) -> np.ndarray:
        self.scratch.append(np.empty(nbytes, BYTE_DTYPE))
        return self.scratch[-1]

    def _allocate(self, nbytes: int) -> np.ndarray:
        if nbytes < _SHARED_SCRATCH_BYTES:
            return self.allocate_private(nbytes)
        self.scratch.append(scratch((nbytes,), BYTE_DTYPE, slot=f"MPI {len(self.scratch)}"))
        return self.scratch[-1]


def _locate_blocks(blocks: Blocks) -> _LocatedBlocks | None:
    """Return where `blocks` are in the user's memory, if none needs packing."""
    memory, counts, starts, end = NO_BYTES, [], [], 0
    for block in blocks:
        start, count = end, 0
        for buffer in block:
            if buffer.nbytes:
                is_elsewhere = buffer.memory is not memory and memory is not NO_BYTES
                if is_elsewhere or buffer.array is None or buffer.memory is ADDRESS_SPACE:
                    return None
                offset = get_address(buffer.array) - get_address(memory := buffer.memory)
                if count and offset != start + count:
                    return None
                start, count = offset - count, count + buffer.nbytes
        counts.append(count)
        starts.append(start)
        end = start + count
    return memory, counts, starts
