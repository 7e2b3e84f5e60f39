"""Case results, and the targets that a suite's results are evaluated against."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from .measurement import Measurement

BOUND_TOLERANCE = 1.2  # a time within this factor of the lower bound is considered optimal


@dataclass(frozen=True)
class CaseResult:
    """The seconds that one operation took at one size and PE count."""

    operation: str
    size: int
    pes: int
    shmem_times: dict[str, float]  # by kind of memory
    peer_times: dict[str, float]  # by library
    lower_bound: float | None
    plain: CaseResult | None = None  # without the read of the target, or with a fixed root

    def get_time(self, memory: str | None = None) -> float:
        """Return shmem's time on `memory`, by default on the slowest memory kind."""
        return self.shmem_times[memory] if memory else max(self.shmem_times.values())

    def get_ratio(self, memory: str | None = None) -> float:
        return min(self.peer_times.values()) / self.get_time(memory)

    def __str__(self) -> str:
        return f"{self.operation} {format_size(self.size)}, {self.pes} PEs"


class Pair(NamedTuple):
    """Two of shmem's results, keyed by column title."""

    first: Measurement
    results: dict[str, float]

    @property
    def ratio(self) -> float:
        first, second = self.results.values()
        return second / first


class TargetStatus(NamedTuple):
    target: str
    measured: str
    met: bool | None  # None if this machine cannot measure it
    plain: str = ""  # `measured` without the read, or with a fixed root


type Target = Callable[[list[CaseResult]], TargetStatus]


def format_size(size: int) -> str:
    for unit, nbytes in (("MiB", 2**20), ("KiB", 2**10), ("MB", 10**6), ("kB", 10**3)):
        if size >= nbytes and size * 10 % nbytes == 0:
            return f"{size / nbytes:g} {unit}"
    return f"{size} B"


def require_mean(memory: str, min_ratio: float) -> Target:
    """Return a target that is met if the geometric mean of the ratios is at least `min_ratio`."""

    def evaluate(cases: list[CaseResult]) -> TargetStatus:
        mean = geometric_mean(case.get_ratio(memory) for case in cases)
        target = f"{memory}: {min_ratio:g}x (geometric mean)"
        return TargetStatus(target, f"{mean:.2f}x", mean >= min_ratio)

    return evaluate


def require_each(memory: str | None, min_ratio: float, tolerance: float = 0) -> Target:
    """Return a target: each case reaches `min_ratio`, or is within `tolerance` of its lower bound.

    If `memory` is None, the target applies to every memory kind.
    """

    def get_margin(case: CaseResult) -> float:
        bound_margin = tolerance * (case.lower_bound or 0) / case.get_time(memory)
        return max(case.get_ratio(memory) / min_ratio, bound_margin)

    def evaluate(cases: list[CaseResult]) -> TargetStatus:
        target = f"{memory}: " * bool(memory) + f"{min_ratio:g}x in every cell"
        worst = min(cases, key=get_margin)
        details = f"{worst.get_ratio(memory):.2f}x"
        if tolerance:
            target += f", or within {tolerance:g}x of the floor"
            if worst.lower_bound:
                details += f", {worst.get_time(memory) / worst.lower_bound:.2f}x the floor"
        pass_count = sum(get_margin(case) >= 1 for case in cases)
        mean = geometric_mean(case.get_ratio(memory) for case in cases)
        measured = f"{pass_count} of {len(cases)}; mean {mean:.2f}x; worst {details} ({worst})"
        return TargetStatus(target, measured, pass_count == len(cases))

    return evaluate


def evaluate_pairs(min_ratio: float, max_ratio: float, pairs: list[Pair]) -> TargetStatus:
    worst = max(pairs, key=lambda pair: max(pair.ratio / max_ratio, min_ratio / pair.ratio))
    pass_count = sum(min_ratio <= pair.ratio <= max_ratio for pair in pairs)
    first, second = worst.results
    bounds = f"{min_ratio:.2g}x to {max_ratio:g}x" if min_ratio else f"at most {max_ratio:g}x"
    measured = f"{pass_count} of {len(pairs)}; worst {worst.ratio:.2f}x ({worst.first.operation})"
    return TargetStatus(f"{second} over {first}: {bounds}", measured, pass_count == len(pairs))
