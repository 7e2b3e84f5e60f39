"""The interface through which a PE reaches its peers, and its shared-memory implementation."""

from collections.abc import Callable, Sequence

from shmem.abi.layout import CommHeader, HandshakeSlot
from shmem.bootstrap.session import BootstrapRequest, BootstrapResult, run_bootstrap
from shmem.job.communicator import Communicator
from shmem.job.status import JobStatus
from shmem.memory.heap import Allocation


class Transport[JobType: JobStatus]:
    """Constructing a transport runs the bootstrap. The defaults serve PEs that share the segment.

    Higher layers implement their operations for shared memory, and pass the class to a `select_`
    method. That returns the class itself, or a substitute that takes the same arguments.
    """

    job: JobType
    session: BootstrapResult
    # The PEs whose part of the segment is only a replica, which the transport updates.
    replicated_pes: frozenset[int] = frozenset()
    needs_atomic_lock = False  # whether CPU atomics must take the atomic domain lock

    def start(self, job: JobType) -> None:
        self.job = job

    def quiesce(self) -> None:
        """Wait until everything that this PE sent has taken effect."""

    def can_address(self, pe: int) -> bool:
        """Return whether loads and stores reach the memory of `pe`."""
        return pe not in self.replicated_pes

    def register_allocation(self, allocation: Allocation) -> bool:
        """Make this PE's copy of `allocation` accessible to all PEs. Return False on failure."""
        return True

    def select_rma_class[T](self, default: type[T], pe: int) -> type[T]:
        """Return the class for a put or get, an atomic operation or a lock on `pe`."""
        return default

    def select_messenger_class[T](self, default: type[T], comm: Communicator) -> type[T]:
        """Return the class for point-to-point messages on `comm`."""
        return default

    def select_context_class[**P, T](
        self, default: Callable[P, T], comm: Communicator
    ) -> Callable[P, T]:
        """Return the constructor of algorithm contexts for collectives on `comm`."""
        return default

    def count_host_comms(self) -> int:
        """Return how many of `job.comms` are a host's part of another, and so not the user's."""
        return 0

    def prepare_comm(self, members: Sequence[int], call: str, offset: int) -> None:
        """Prepare `members` to read this PE's new communicator buffers at `offset`."""

    def discard_comm(self, offset: int) -> None:
        """Undo `prepare_comm` for a communicator that another member failed to create."""

    def publish_handshake(self, pe: int, slot: HandshakeSlot) -> None:
        """Make `slot`, which this PE has just written, visible to `pe`."""

    def release_comm(self, pe: int, header_address: int) -> None:
        """Drop this PE's reference to the communicator buffers of `pe`."""
        self.job.atomics.fetch_add(header_address + CommHeader.reference_count.offset, -1)

    def request_baseline(self, pe: int, generation: int) -> None:
        """Request the current wait state of the replicated `pe`, for `WaitMonitor.set_baseline`."""


class SharedMemoryTransport[JobType: JobStatus](Transport[JobType]):
    def __init__(self, request: BootstrapRequest) -> None:
        self.session = run_bootstrap(request)
