"""Initialization and finalization of a job."""

from shmem.bootstrap.parent_pe import is_child_of_job, is_importing_main
from shmem.bootstrap.session import BootstrapRequest, reserve_address
from shmem.job import lifecycle
from shmem.job.job import Job
from shmem.job.transport import SharedMemoryTransport, Transport
from shmem.scheduling.recording import forbid_capture
from shmem.system.errors import (
    BootstrapError,
    CaptureError,
    DeadlockError,
    HeapError,
    MismatchError,
    PeerError,
    ShmemError,
    WaitTimeoutError,
)
lazy from shmem.internode.transport import MpiTransport

__all__ = [
    "BootstrapError", "CaptureError", "DeadlockError", "HeapError", "MismatchError", "PeerError",
    "ShmemError", "WaitTimeoutError", "finalize", "get_unique_id", "init", "my_pe", "n_pes",
]  # fmt: skip


def _create_transport(request: BootstrapRequest) -> Transport[Job]:
    return (MpiTransport if request.rank_info.spans_hosts else SharedMemoryTransport)(request)


lifecycle.create_transport = _create_transport


def init(
    my_pe: int | None = None,
    n_pes: int | None = None,
    address: str | None = None,
    heap_size: int | str | None = None,
    timeout: float | None = None,
) -> None:
    """Connect to the other PEs at `address` and map the heap. In a running job, add a reference.

    Omitted arguments come from the launcher's environment; without one, the job has a single PE.
    """
    if n_pes is None and is_importing_main() and is_child_of_job():
        return  # an error would make a `multiprocessing.Pool` restart its workers forever
    lifecycle.start_job(my_pe, n_pes, address, heap_size, timeout, adds_reference=True)


def finalize() -> None:
    """Complete this PE's streams and queues and leave the job, without waiting for other PEs.

    A call that matches a nested `init` only releases its reference, unless the job has failed.
    """
    forbid_capture("finalize")
    lifecycle.release_job()


def my_pe() -> int:
    """Return this PE's number, from 0."""
    return lifecycle.get_rank_and_size()[0]


def n_pes() -> int:
    """Return the number of PEs in the job."""
    return lifecycle.get_rank_and_size()[1]


def get_unique_id() -> str:
    """Return an unused address for a new job, which every PE then passes to `init`."""
    return reserve_address()
