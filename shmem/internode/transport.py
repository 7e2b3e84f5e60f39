"""The transport of a job that spans hosts: MPI for remote PEs, shared memory for local ones."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from shmem.abi.layout import WORD, CommHeader, HandshakeSlot
from shmem.bootstrap.session import BootstrapRequest
from shmem.internode.bootstrap import run_mpi_bootstrap
from shmem.internode.collectives import InterNodeContext
from shmem.internode.connection import get_connection
from shmem.internode.leaders import LeaderGroup
from shmem.internode.p2p import MpiEndpoint
from shmem.internode.replication import create_replica, make_part, reserve_replica, set_flag
from shmem.internode.rma import MpiAtomic, MpiLockWord, MpiRma
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.transport import Transport
from shmem.memory.heap import Allocation

_RMA_CLASSES: Mapping[Any, Any] = frozendict(
    (subclass.__base__, subclass) for subclass in (MpiRma, MpiAtomic, MpiLockWord)
)


class MpiTransport(Transport[Job]):
    needs_atomic_lock = True

    def __init__(self, request: BootstrapRequest) -> None:
        self.session, self.connection = run_mpi_bootstrap(request)
        self.replicated_pes = frozenset(range(request.rank_info.n_pes) - self.session.pids.keys())

    def start(self, job: Job) -> None:
        super().start(job)
        for pe in self.replicated_pes:
            reserve_replica(job, job.world.comm_headers[pe] - job.segment.address)
        self._add_group(job.world, job._make_predefined_comm(list(job.local_pes), name=2))
        self.connection.start(job)

    def quiesce(self) -> None:
        self.connection.quiesce()

    def register_allocation(self, allocation: Allocation) -> bool:
        return self.connection.window.attach(self.job, allocation)

    def select_rma_class[T](self, default: type[T], pe: int) -> type[T]:
        return default if self.can_address(pe) else _RMA_CLASSES[default]

    def select_messenger_class(self, default: type, comm: Communicator) -> type:
        return default if comm.shares_memory else MpiEndpoint

    def select_context_class(self, default: Callable, comm: Communicator) -> Callable:
        if comm.shares_memory:
            return default
        group = self.connection.leaders.groups.get(comm.comm_headers[comm.rank])
        return partial(InterNodeContext, self.job, comm, group or self._add_group(comm))

    def _add_group(self, comm: Communicator, host_comm: Communicator | None = None) -> LeaderGroup:
        job, network = self.job, self.connection.leaders
        headers = dict(zip(comm.members, comm.comm_headers, strict=True))
        if len(pes := [pe for pe in comm.members if pe in job.local_pes]) == 1:
            host_comm = None
        else:
            offsets = [CommHeader.from_address(headers[pe]).host_offset for pe in pes]
            host_comm = host_comm or job.make_comm(pes, offsets, ~comm.name)
            host_comm.parent, job.comms[host_comm.address] = comm, host_comm
        group = LeaderGroup(job, network, comm, self.connection.hosts, host_comm)
        return network.groups.setdefault(headers[job.pe], group)

    def count_host_comms(self) -> int:
        groups = list(self.connection.leaders.groups.values())
        return 1 + sum(group.host_comm is not None for group in groups)  # the one is TEAM_SHARED

    def prepare_comm(self, members: Sequence[int], call: str, offset: int) -> None:
        """Reset each host's replica, which may hold an earlier communicator's sequence numbers."""
        job, hosts = self.job, self.connection.hosts
        header = CommHeader.from_address(job.segment.address + offset)
        header.host_offset = 0
        if 1 < (local_count := len(job.local_pes & set(members))) < len(members):
            header.host_offset = job.arena.allocate(job.tuning.comm_bytes)
            job.arena.reserve(header.host_offset, job.tuning.comm_bytes)
            job.clear_headers(header.host_offset)
            CommHeader.from_address(
                job.segment.address + header.host_offset
            ).reference_count = local_count
        for pe in {hosts[pe]: pe for pe in members if pe in self.replicated_pes}.values():
            self.connection.call_remote(call, pe, create_replica, offset)

    def discard_comm(self, offset: int) -> None:
        if host_offset := CommHeader.from_address(self.job.segment.address + offset).host_offset:
            self.job.arena.free(host_offset)

    def publish_handshake(self, pe: int, slot: HandshakeSlot) -> None:
        if pe in self.replicated_pes:
            address = ctypes.addressof(slot)
            body = make_part(self.job, address + WORD, ctypes.sizeof(slot) - WORD)
            offset = address - self.job.segment.address
            self.connection.send(pe, set_flag, offset, slot.sequence_number, [pe], parts=[body])

    def release_comm(self, pe: int, header_address: int) -> None:
        if pe in self.replicated_pes:
            self.connection.send(pe, _release_comm, header_address - self.job.segment.address)
            return
        job = self.job
        if pe == job.pe and (group := self.connection.leaders.groups.pop(header_address, None)):
            group.free()
            if group.host_comm:
                del job.comms[group.host_comm.address]
        if host_offset := CommHeader.from_address(header_address).host_offset:
            super().release_comm(pe, job.segment.address + host_offset)
            if pe == job.pe:
                job.arena.retire_comm(host_offset)
        super().release_comm(pe, header_address)

    def request_baseline(self, pe: int, generation: int) -> None:
        self.connection.send(pe, _send_baseline, self.job.pe, generation, wakes=False)


def _release_comm(job: Job, offset: int) -> None:
    Transport.release_comm(job.transport, job.pe, job.segment.address + offset)


def _send_baseline(job: Job, requester: int, generation: int) -> None:
    word = job.monitor.load_state_word(job.pe)
    get_connection(job).send(requester, _set_baseline, job.pe, generation, word, wakes=False)


def _set_baseline(job: Job, pe: int, generation: int, word: int) -> None:
    job.monitor.set_baseline(pe, generation, word)
