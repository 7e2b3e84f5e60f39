"""The bootstrap server of a job, and the environment variables of each PE."""

import os
from collections.abc import Mapping

from shmem.bootstrap.address import Address, reserve_free_port
from shmem.bootstrap.environment import make_pe_environment
from shmem.bootstrap.listener import open_listener
from shmem.system import cgroup, linux
from shmem.system.settings import MAX_PES
lazy from shmem.bootstrap.server import Coordinator

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")


def check_pe_count(n_pes: object) -> None:
    if isinstance(n_pes, bool) or not hasattr(n_pes, "__index__"):
        raise TypeError(f"the number of PEs must be an integer, not {n_pes!r}")
    if not 1 <= n_pes.__index__() <= MAX_PES:
        raise ValueError(f"the number of PEs must be from 1 to {MAX_PES}, not {n_pes}")


def check_timeout(seconds: float) -> None:
    if not seconds > 0:
        raise ValueError(f"the timeout must be a positive number of seconds, not {seconds}")


def count_usable_cores() -> int:
    return len(linux.get_usable_cpus()[: cgroup.read_cpu_quota(cgroup.list_directories("cpu"))])


def add_default_variables(environment: Mapping[str, str], thread_count: int) -> dict[str, str]:
    """Return `environment` with unbuffered output, stack dumps and library thread counts set."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    # The BLAS libraries fall back on OMP_NUM_THREADS, so their variables would override the user's.
    if "OMP_NUM_THREADS" not in environment:
        defaults |= dict.fromkeys(("OMP_NUM_THREADS", *_BLAS_VARIABLES), str(max(1, thread_count)))
    return {**defaults, **environment, "PYTHONFAULTHANDLER": "1"}


class Rendezvous:
    """Holds a job's bootstrap address, and a port for torch.distributed.

    With `is_deferred`, the caller starts the coordinator, whose imports can overlap the PEs' start.
    """

    coordinator: Coordinator

    def __init__(
        self, n_pes: int, address: Address | None = None, is_deferred: bool = False
    ) -> None:
        self._n_pes = n_pes
        self._job_id = os.urandom(16).hex()
        self._listener = open_listener(address)
        self.address = self._listener.address
        self._torch_address, self._port_reservation_fd = reserve_free_port()
        if not is_deferred:
            self.start_coordinator()

    def start_coordinator(self) -> None:
        self.coordinator = Coordinator(self._n_pes, self._job_id, self._listener)

    def make_environment(self, pe: int) -> dict[str, str]:
        return {
            "RANK": str(pe),
            "LOCAL_RANK": str(pe),
            "WORLD_SIZE": str(self._n_pes),
            "LOCAL_WORLD_SIZE": str(self._n_pes),
            "MASTER_ADDR": self._torch_address.host,
            "MASTER_PORT": str(self._torch_address.port),
            **make_pe_environment(pe, self._n_pes, self.address, self._job_id),
        }

    def close(self) -> None:
        if hasattr(self, "coordinator"):
            self.coordinator.close()
        self._listener.socket.close()
        os.close(self._port_reservation_fd)
