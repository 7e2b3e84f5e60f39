"""The workloads in shmem4py."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
from shmem4py import shmem

from .one_sided import OneSidedWorkloads


class Backend(OneSidedWorkloads):
    library = shmem

    def __init__(self) -> None:
        self.pe: int = shmem.my_pe()
        self.n_pes: int = shmem.n_pes()
        self.barrier: Callable[[], object] = shmem.barrier_all
        self._values = shmem.zeros(2)

    def reduce_max(self, value: float) -> float:
        self._values[0] = value
        self.barrier()
        shmem.max_reduce(self._values[1:], self._values[:1])
        self.barrier()
        return float(self._values[1])

    def _bind_put_signal(
        self, target: np.ndarray, source: np.ndarray, pe: int, cleanup: ExitStack
    ) -> tuple[Callable[[], None], Callable[[int], object]]:
        """Emulate put_signal, which Open MPI 4.1 lacks, with a put, a fence and an atomic."""
        signal = self._make_zeros(1, cleanup)

        def send() -> None:
            shmem.put(target, source, pe)
            shmem.fence()
            shmem.atomic_add(signal, 1, pe)

        return send, partial(shmem.wait_until, signal, shmem.CMP_GE)
