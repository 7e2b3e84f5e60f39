"""Updates of replicas: flags with the data that they guard, and each PE's state."""

from collections.abc import Callable, Sequence
from typing import Any

from shmem.abi.layout import LINE_PAIR, PeState
from shmem.abi.mpi import REPLICA_PREFIX_BYTES
from shmem.internode.active_messages import Part
from shmem.job.job import Job


def make_part(job: Job, address: int, nbytes: int) -> Part:
    """Return a range of this host's segment, addressed to the same offset in the receiver's."""
    offset = address - job.segment.address
    return offset, job.segment.buffer[offset : offset + nbytes]


def set_flag(job: Job, offset: int, value: int, pes_to_wake: Sequence[int] = ()) -> None:
    address = job.segment.address + offset
    job.atomics.exchange(address, value)
    for pe in pes_to_wake:
        job.atomics.signal(address, 0, job.doorbell(pe))


def reserve_replica(job: Job, offset: int) -> None:
    """Commit as much of the replica of a remote PE's communicator as small steps use."""
    first_staging, tuning = offset + LINE_PAIR, job.tuning
    job.segment.reserve(offset, tuning.tile_offset)
    for staging in (first_staging, first_staging + tuning.replicated_staging_bytes):
        job.segment.reserve(staging, REPLICA_PREFIX_BYTES)


def create_replica(job: Job, offset: int) -> None:
    if not job.has_ended:  # otherwise the communicator never opens
        reserve_replica(job, offset)
        job.clear_headers(offset)


def extend_replica(job: Job, header_offset: int) -> None:
    """Commit the whole of a replica's two staging buffers."""
    if not job.has_ended:
        job.segment.reserve(header_offset, 2 * job.tuning.replicated_staging_bytes)


def _set_failure_reporter(job: Job, pe: int) -> None:
    job.atomics.compare_exchange(job.segment.address, 0, 1 + pe)


class StateReplicator:
    """Notifies the other hosts when this PE is blocked, has failed the job, or has finalized."""

    def __init__(self, job: Job, hosts: Sequence[int], send: Callable[..., None]) -> None:
        self._job = job
        self._send = send
        self._other_hosts = set(hosts) - {hosts[job.pe]}
        self._offset = job.layout.get_pe_state_offset(job.pe)
        self._sent_blocked_state = 0
        self._sent_failure = self._sent_finalized = False

    def have_all_finalized(self) -> bool:
        return self._sent_finalized and all(map(self._job.has_finalized, range(self._job.n_pes)))

    def replicate_state(self, is_quiescent: Callable[[], bool]) -> None:
        job = self._job
        if self._sent_finalized:
            return
        has_finalized = job.has_finalized(job.pe)  # first, since a failure may come just before
        if not self._sent_failure and job.atomics.load(job.segment.address) == 1 + job.pe:
            self._sent_failure = True
            fields = PeState.failure_type, PeState.failure
            self._send_fields(fields, _set_failure_reporter, job.pe)
        if (blocked_state := job.monitor.load_state_word(job.pe)) != self._sent_blocked_state:
            self._sent_blocked_state = blocked_state
            offset = self._offset + PeState.blocked_state.offset
            fields = PeState.waits, PeState.waits_for_any_pe
            self._send_fields(fields, set_flag, offset, blocked_state)
        if has_finalized and is_quiescent():
            self._sent_finalized = True
            self._send_fields([], set_flag, self._offset + PeState.finalized.offset, 1)

    def _send_fields(
        self, fields: Sequence[Any], function: Callable[..., None], *arguments: int
    ) -> None:
        address = self._job.segment.address + self._offset
        parts = [make_part(self._job, address + field.offset, field.size) for field in fields]
        for host in self._other_hosts:
            self._send(host, function, *arguments, parts=parts, wakes=False)
