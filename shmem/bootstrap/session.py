"""The bootstrap of one PE: it connects to its peers and maps the job's segment."""

import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from shmem.bootstrap.address import reserve_free_port
from shmem.bootstrap.environment import RankInfo
from shmem.memory.segment import Segment
from shmem.system import cgroup, linux
lazy from shmem.bootstrap.client import BootstrapClient  # a job of one PE needs no ZeroMQ

_MAX_RESERVED_PORTS = 128
_reserved_port_fds: deque[int] = deque()

# Run at exit, after the job has been finalized.
exit_callbacks: list[Callable[[], None]] = []


class BootstrapRequest(NamedTuple):
    rank_info: RankInfo
    heap_size: int
    segment_size: int
    timeout: float
    # Once this is called, the other PEs may wait for this PE, even if the bootstrap then raises.
    on_mapped: Callable[[Segment], None] = lambda segment: None


class BootstrapResult(NamedTuple):
    segment: Segment
    pids: dict[int, int]  # of the PEs on this host
    usable_cores: int  # of all those PEs
    own_cores: int  # this PE's share of them, at least 1


def run_bootstrap(request: BootstrapRequest) -> BootstrapResult:
    """Return once every PE has mapped a new, zeroed segment and the segment is unlinked."""
    rank_info, heap_size, segment_size, timeout, on_mapped = request
    quota = cgroup.read_cpu_quota(cgroup.list_directories("cpu"))
    if rank_info.n_pes == 1:
        segment = Segment.create(segment_size)
        segment.unlink()
        cores = len(linux.get_usable_cpus()[:quota])
        return BootstrapResult(segment, {0: os.getpid()}, cores, cores)

    client = BootstrapClient(rank_info, heap_size, segment_size, quota, timeout, on_mapped)
    segment, (pids, usable_cores, own_cores) = client.join_job()
    return BootstrapResult(segment, dict(enumerate(pids)), usable_cores, own_cores)


def reserve_address() -> str:
    """Return a free address for PE 0. Only the latest stay reserved, since each holds an fd."""
    address, fd = reserve_free_port()
    _reserved_port_fds.append(fd)
    if len(_reserved_port_fds) > _MAX_RESERVED_PORTS:
        os.close(_reserved_port_fds.popleft())
    return str(address)
