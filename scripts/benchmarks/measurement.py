"""The description of a measurement, as sent to the workers and saved with the results."""

from typing import NamedTuple

SHMEM = "shmem"
# Variants of the plain timing loop: each call is followed by a read of its whole target, or has the
# next PE as its root.
READ, ROTATE = "read", "rotate"
# Modes of a job: with process_vm_readv refused, on two hosts, or under `shmemrun --mpi4py`.
NO_CMA, TWO_HOSTS, MPI4PY = "no-cma", "two-hosts", "mpi4py"


class Measurement(NamedTuple):
    """`workload` selects a backend's `make_{workload}_case`, or an entry of `PROCESS_METRICS`.

    Details may follow the name in `operation`, as in `allreduce/int8/max`. The field order and
    values are the format of the saved results.
    """

    library: str
    workload: str
    pes: int
    operation: str = ""
    size: int = 0
    memory: str = "ordinary"
    mode: str = ""
    variant: str = ""

    @property
    def name(self) -> str:
        return self.operation.partition("/")[0]

    def __str__(self) -> str:
        description = f"{self.workload} {self.operation}".strip()
        details = ", ".join(filter(None, (self.memory, self.mode, self.variant)))
        return f"{self.library}: {description}, size {self.size}, {self.pes} PEs, {details}"


type Results = dict[Measurement, float]


class ComparisonError(Exception):
    """The comparison cannot continue."""
