"""The operations that implement a sync group."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shmem.collectives.algorithms.presynchronized import emit_data_phase, pack_source
from shmem.collectives.lowering import create_context
from shmem.collectives.operations import CollectiveOperation, make_arguments
from shmem.graph.passes.merge_syncs import NegotiatedCall
from shmem.memory.addresses import get_address_or_zero
from shmem.program.builder import Value
from shmem.scheduling.operation import LoweringContext, Operation


@dataclass(eq=False)
class SyncOperation(Operation):
    """One synchronization, which carries the signature of `call`."""

    call: CollectiveOperation
    packs: Sequence[tuple[CollectiveOperation, int]] = ()  # with their staging offsets
    packing_ranks: Sequence[int] = ()  # the ranks that pack a source
    packed_bytes: int = 0  # the most that any of them packs
    # The staging buffers of those ranks, in the program that is being built.
    staging: dict[int, Value] = field(default_factory=dict)

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return [array for call, _ in self.packs for array in call.reads]

    def describe(self) -> str:
        return f"synchronize, after packing {len(self.packs)}" if self.packs else "synchronize"

    def emit(self, lowering: LoweringContext) -> None:
        context = create_context(lowering, self.call.comm, self.call.signature, self.call.nbytes)
        if self.packing_ranks:
            is_tiny = self.packed_bytes <= context.staging_capacity
            staging = context.get_staging() if is_tiny else context.get_payloads()
            self.staging = {rank: staging(rank) for rank in self.packing_ranks}
        for call, offset in self.packs:
            address, source = self.staging[context.rank] + offset, get_address_or_zero(call.source)
            pack_source(context, call.collective, address, source, call.nbytes)
        context.synchronize()


@dataclass(eq=False)
class DataPhase(Operation):
    """The data phase of a collective, between synchronizations that other operations emit."""

    negotiated: NegotiatedCall
    source: np.ndarray | None
    packed: dict[int, int]
    sync: SyncOperation

    @property
    def reads(self) -> Sequence[np.ndarray]:
        return () if self.source is None else (self.source,)

    @property
    def writes(self) -> Sequence[np.ndarray]:
        return self.negotiated.call.writes

    def describe(self) -> str:
        return f"deliver {self.negotiated.call.describe()}"

    def emit(self, lowering: LoweringContext) -> None:
        plan, call, infos = lowering.builder, self.negotiated.call, self.negotiated.infos
        comm, collective = call.comm.shape, call.collective
        target, source = get_address_or_zero(call.target), get_address_or_zero(self.source)

        def get_source(rank: int) -> Value:
            if rank == comm.rank:
                return source
            if rank in self.packed:
                return self.sync.staging[rank] + self.packed[rank]
            return comm.segment.start + (infos[rank].source or 0)

        targets = [comm.segment.start + (info.target or 0) for info in infos]
        arguments = make_arguments(plan, collective, call.signature, target, source, call.nbytes)
        push_targets = targets if self.negotiated.pushes else None
        emit_data_phase(plan, comm, collective, arguments, get_source, push_targets)
