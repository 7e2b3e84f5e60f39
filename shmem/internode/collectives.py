"""Collectives on a communicator that spans hosts.

Those for which `routed.find_algorithm` has none use the staged algorithms of one host. Before each
synchronization a member sends its sync header, and the parts of its staging buffer that are read
remotely, once to each other host. One member there stores them in the replica, which all members of
that host read. Compiled code sends a small step.
"""

import itertools
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof, sizeof
from dataclasses import replace
from functools import cached_property

from shmem.abi.layout import CommState, SyncHeader
from shmem.abi.mpi import REPLICA_PREFIX_BYTES, SendDescriptor
from shmem.abi.signature import ARGUMENT_ERRORS_SHIFT
from shmem.collectives.algorithms.context import (
    AlgorithmContext,
    CollectiveArguments,
    HostServices,
    PushProtocol,
    StagingLookup,
)
from shmem.internode.connection import get_connection
from shmem.internode.hierarchical import Algorithm
from shmem.internode.leaders import LeaderGroup
from shmem.internode.replication import extend_replica, make_part, set_flag
from shmem.internode.routed import RoutedCall, find_algorithm
from shmem.job.communicator import CommLayout, Communicator
from shmem.job.job import Job
from shmem.memory.intervals import merge_ranges
from shmem.program.builder import ProgramBuilder, Value

_SIGNATURE = struct.Struct("3q")
_Range = tuple[int, Value, Value]  # the receiver, an address and a length


class _InterNodeSender:
    """Sends this member's steps, and receives those assigned to it."""

    def __init__(self, job: Job, comm: Communicator) -> None:
        self._job = job
        self._connection = connection = get_connection(job)
        self._state = CommState.from_address(comm.shape.state)
        headers = [payload - sizeof(SyncHeader) for payload in comm.shape.payloads]
        self._header = headers[comm.rank] - job.segment.address
        self._pes_by_host: dict[int, list[int]] = defaultdict(list)
        for pe in comm.members:
            self._pes_by_host[connection.hosts[pe]].append(pe)

        def assign_receivers(host: int) -> dict[int, int]:
            """Map each remote member to a receiver on `host`, round-robin."""
            receivers = itertools.cycle(self._pes_by_host[host])
            senders = (pe for pe in comm.members if connection.hosts[pe] != host)
            return dict(zip(senders, receivers, strict=False))

        own_host = connection.hosts[job.pe]
        self.receivers = {
            host: assign_receivers(host)[job.pe] for host in self._pes_by_host if host != own_host
        }
        self.receiver_by_rank = {
            rank: self.receivers[connection.hosts[pe]]
            for rank, pe in enumerate(comm.members)
            if connection.hosts[pe] != own_host
        }
        senders = [pe for pe, receiver in assign_receivers(own_host).items() if receiver == job.pe]
        self._incoming = array("q", [headers[comm.members.index(pe)] for pe in senders])
        self._pes = array("q", self.receivers.values())
        self._sent = array("q", [0] * len(self._pes))
        self._extended_pes: set[int] = set()  # receivers whose replica has all its memory
        self._descriptor = SendDescriptor(
            connection.eager.address,
            comm.shape.state,
            self._header,
            self._sent.buffer_info()[0],
            *self._pes.buffer_info(),
            *self._incoming.buffer_info(),
        )

    def emit(
        self, plan: ProgramBuilder, signature: Sequence[Value], ranges: Sequence[_Range]
    ) -> None:
        descriptor = addressof(self._descriptor)
        words = [word for each in ranges for word in each]
        plan.call(self._connection.eager.send_step, descriptor, *signature, len(ranges), *words)
        is_over = plan.load(descriptor + SendDescriptor.is_over.offset)
        plan.branch([(0, is_over)], lambda: plan.call(self._send_remaining, *signature, *words))

    def _send_remaining(self, call: int, count: int, context: int, *ranges: int) -> None:
        """Send and receive what the compiled fast path did not."""
        job, state = self._job, self._state
        staging, sequence_number = state.next_staging, state.sequence + 1
        header = self._header + staging
        context += state.call_argument_errors << ARGUMENT_ERRORS_SHIFT
        signature = header + SyncHeader.call.offset, _SIGNATURE.pack(call, count, context)
        ranges_by_pe: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for pe, address, nbytes in zip(ranges[::3], ranges[1::3], ranges[2::3], strict=True):
            if nbytes > 0:
                ranges_by_pe[pe].append((address, address + nbytes))
        for (host, pe), is_sent in zip(self.receivers.items(), self._sent, strict=True):
            if not is_sent:
                merged = merge_ranges(ranges_by_pe[pe])
                parts = [signature, *(make_part(job, start, end - start) for start, end in merged)]
                limit = job.segment.address + header + REPLICA_PREFIX_BYTES
                if pe not in self._extended_pes and any(end > limit for _, end in merged):
                    self._extended_pes.add(pe)
                    self._connection.send(pe, extend_replica, self._header)
                arguments = header, sequence_number, self._pes_by_host[host]
                self._connection.send(pe, set_flag, *arguments, parts=parts)
        load = job.atomics.load
        self._connection.poll_briefly(
            lambda: all(load(address + staging) >= sequence_number for address in self._incoming)
        )


class InterNodeContext(AlgorithmContext):
    def __init__(
        self,
        job: Job,
        comm: Communicator,
        group: LeaderGroup,
        plan: ProgramBuilder,
        layout: CommLayout,
        signature: Value,
        count: Value,
        tag: int,
        services: HostServices | None = None,  # only for steps within the host
    ) -> None:
        super().__init__(plan, replace(layout, swap_buffers=()), signature, count, tag)
        self._eager = get_connection(job).eager
        self._job, self._communicator, self._group = job, comm, group
        if host_comm := group.host_comm:
            self._host_arguments = plan, host_comm.shape, signature, count, tag, services
        self._staging_buffers: StagingLookup | None = None  # reset by `declare_readers`
        self._outgoing: list[_Range] = []

    @cached_property
    def _sender(self) -> _InterNodeSender:
        return _InterNodeSender(self._job, self._communicator)

    def emit_algorithm(
        self, name: str, algorithm: Algorithm, arguments: CollectiveArguments
    ) -> None:
        if not (emit := find_algorithm(name, self._group, arguments.is_associative)):
            return algorithm(self, arguments)
        plan, eager, group = self.plan, self._eager, self._group
        plan.call(
            eager.enter_call, group.exchange_address, self._signature, self._count, self._context
        )

        def make_host_context() -> AlgorithmContext:
            context = AlgorithmContext(*self._host_arguments)
            context._context = self._context
            return context

        emit(RoutedCall(self, arguments, group, make_host_context, eager.start_exchange))
        plan.call(eager.call_sync_window, eager.address)

    def get_staging(self) -> StagingLookup:
        self._staging_buffers = super().get_staging()
        return self._staging_buffers

    def declare_readers(
        self, readers: Iterable[int], part: Callable[[int], tuple[Value, Value]]
    ) -> None:
        self._staging_buffers = None
        receivers = self._sender.receiver_by_rank
        self._outgoing += [(receivers[rank], *part(rank)) for rank in readers if rank in receivers]

    def synchronize(self) -> None:
        if self._staging_buffers:
            full_range = self._staging_buffers(self.rank), self.tuning.tile
            self.declare_readers(self.all_ranks, lambda _: full_range)
        outgoing, self._outgoing = list(dict.fromkeys(self._outgoing)), []
        self._sender.emit(self.plan, (self._signature, self._count, self._context), outgoing)
        super().synchronize()
        self.plan.call(self._eager.call_sync_window, self._eager.address)

    def select_protocol(
        self,
        nbytes: Value,
        threshold: int,
        operands: Sequence[Value],
        direct: Callable[[], None],
        staged: Callable[[], None],
        push: PushProtocol | None = None,
    ) -> None:
        staged()
