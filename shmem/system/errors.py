"""The exceptions for all errors other than invalid arguments."""

from collections.abc import Iterable
from itertools import groupby

_MIN_RANGE_LENGTH = 4


def format_pes(pes: Iterable[int]) -> str:
    """Return a phrase such as "PE 3" or "PEs 0, 2, 4-15"."""
    pes, parts = list(pes), []
    for _, group in groupby(enumerate(pes), lambda item: item[1] - item[0]):
        run = [str(pe) for _, pe in group]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) >= _MIN_RANGE_LENGTH else run
    return f"PE{'s' if len(pes) > 1 else ''} {', '.join(parts)}"


class ShmemError(RuntimeError):
    """The base of the runtime's errors."""

    call_site = ""  # of this PE, in an error whose message all PEs share

    def __str__(self) -> str:
        return super().__str__() + (self.call_site and f"\nThis PE was in {self.call_site}")


class BootstrapError(ShmemError):
    """The PEs could not form a job."""


class HeapError(ShmemError):
    """The symmetric heap, or the memory behind it, is full."""


class PeerError(ShmemError):
    """Another PE died, failed or finalized while this PE depended on it."""


class MismatchError(ShmemError):
    """PEs made different calls where they had to make the same one."""


class DeadlockError(ShmemError):
    """Some or all PEs wait, and nothing can wake any of them."""


class WaitTimeoutError(ShmemError):
    """A wait exceeded its timeout."""


class CaptureError(ShmemError):
    """An operation cannot be captured in a graph, or a graph cannot be replayed."""


class GlobalExit(SystemExit):
    """A PE called `global_exit`, so every PE exits with that status."""

    def __init__(self, status: int | str) -> None:
        self.status = int(status)
        super().__init__(self.status)
