"""The collective operations. Their arrays are contiguous, and disjoint or exactly in place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shmem.abi.dtypes import is_half
from shmem.abi.signature import Signature, describe_call
from shmem.collectives.algorithms.alltoallv import emit_alltoallv
from shmem.collectives.algorithms.context import IDENTITY_BYTES, CollectiveArguments
from shmem.collectives.algorithms.counts import CountField, CountTable
from shmem.collectives.algorithms.registry import EXCLUSIVE_SCAN, Collective
from shmem.collectives.lowering import create_context
from shmem.collectives.program_cache import INPUT_COUNT, get_cached_program, get_or_build
from shmem.jit.reductions import get_identity, get_reducer
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.memory.addresses import get_address, get_address_or_zero
from shmem.program.builder import ProgramBuilder, Value
from shmem.program.executable import Executable
from shmem.scheduling.operation import Copy, LoweringContext, Operation

type CountArrays = dict[CountField, np.ndarray]


def make_arguments(
    builder: ProgramBuilder,
    collective: Collective,
    signature: Signature,
    target: Value,
    source: Value,
    nbytes: Value,
) -> CollectiveArguments:
    """Return the arguments of an algorithm whose blocks are consecutive."""
    arguments = CollectiveArguments(target, source, nbytes, nbytes, signature.root or 0)
    dtype, op = signature.dtype, signature.operator
    if not op or dtype is None:
        return arguments
    # "avg" divides once, and half-precision results are rounded once.
    is_associative = op != "avg" and not is_half(dtype)
    arguments = replace(arguments, reducer=get_reducer(dtype, op), is_associative=is_associative)
    if collective is not EXCLUSIVE_SCAN:
        return arguments
    identities = np.full(IDENTITY_BYTES // dtype.itemsize, get_identity(dtype, op), dtype)
    builder.keep_alive(identities)
    return replace(arguments, identity=get_address(identities))


@dataclass(eq=False)
class CollectiveOperation(Operation):
    """A fixed-count collective. An operand that this PE does not use is None."""

    collective: Collective
    target_comm: Communicator
    signature: Signature
    target: np.ndarray | None = None
    source: np.ndarray | None = None
    nbytes: int = 0

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return () if self.source is None else (self.source,)

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return () if self.target is None else (self.target,)

    @property
    def comm(self) -> Communicator:
        return self.target_comm

    def describe(self) -> str:
        return describe_call(self.signature.pack(), self.nbytes)

    def emit(self, lowering: LoweringContext) -> None:
        self._emit(lowering, self._get_inputs())

    def _get_inputs(self) -> tuple[int, int, int]:
        return get_address_or_zero(self.target), get_address_or_zero(self.source), self.nbytes

    def _emit(self, lowering: LoweringContext, inputs: Sequence[Value]) -> None:
        target, source, nbytes, *_ = inputs
        arguments = make_arguments(
            lowering.builder, self.collective, self.signature, target, source, nbytes
        )
        context = create_context(lowering, self.target_comm, self.signature, nbytes)
        self.collective.algorithm(context, arguments)

    def get_eager_program(self, job: Job) -> Executable:
        """Return the program for this signature, which serves every size and address."""
        return get_cached_program(job, self.comm, (self.collective, self.signature), self._emit)

    def run(self, job: Job) -> None:
        self.get_eager_program(job).run(*self._get_inputs())


@dataclass(eq=False)
class AlltoallvOperation(Operation):
    """An alltoallv. Each execution reads `counts` and fills `received`."""

    target_comm: Communicator
    signature: Signature
    target: np.ndarray
    source: np.ndarray
    row_bytes: int
    counts: CountArrays
    received: np.ndarray

    @property
    def reads(self) -> Sequence[np.ndarray]:
        # `target` may be written only in part, so its previous content is an input.
        return (self.source, self.target, *self.counts.values())

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return (self.target, self.received)

    @property
    def comm(self) -> Communicator:
        return self.target_comm

    def describe(self) -> str:
        return describe_call(self.signature.pack(), self.row_bytes)

    def make_table(self) -> CountTable:
        return CountTable(self.signature.call, self.comm.members, self.comm.rank, self.counts)

    def _get_inputs(self) -> tuple[int, int, int, int, int]:
        target, source = self.target, self.source
        return get_address(target), get_address(source), self.row_bytes, len(target), len(source)

    def _emit(self, lowering: LoweringContext, table: CountTable, inputs: Sequence[Value]) -> None:
        target, source, row_bytes, target_rows, source_rows = inputs
        lowering.builder.keep_alive(table)
        context = create_context(lowering, self.target_comm, self.signature, row_bytes)
        arguments = CollectiveArguments(target, source, row_bytes, 0)
        emit_alltoallv(context, arguments, table, target_rows, source_rows)

    def emit(self, lowering: LoweringContext) -> None:
        table = self.make_table()
        if all(values.dtype == np.int64 for values in self.counts.values()):
            for field, values in self.counts.items():
                Copy(table.values[field], values).emit(lowering)
        else:
            lowering.builder.call(partial(table.fill, self.counts))
        self._emit(lowering, table, self._get_inputs())
        Copy(self.received, table.values[CountField.RECV_COUNTS]).emit(lowering)

    def get_eager_program(self, job: Job) -> tuple[Executable, CountTable]:
        def build() -> tuple[Executable, CountTable]:
            lowering, table = LoweringContext(job, ProgramBuilder(INPUT_COUNT)), self.make_table()
            self._emit(lowering, table, lowering.builder.inputs)
            return lowering.finish(), table

        return get_or_build(self.target_comm, (self.signature, *self.counts), build)

    def run(self, job: Job) -> None:
        program, table = self.get_eager_program(job)
        table.fill(self.counts)
        program.run(*self._get_inputs())
        self.received[:] = table.values[CountField.RECV_COUNTS]
