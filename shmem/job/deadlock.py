"""The deadlock decision, made from the states that PEs publish. It uses no clock and no I/O."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

# Of the scans after a baseline, the first may have begun before it, and the second may count a
# condition that was tested before it.
_REQUIRED_SCANS = 3


class WaitState(NamedTuple):
    """What a PE publishes while all its threads are blocked. The default means running."""

    epoch: int = 0  # changes whenever the PE's waits or blocked threads do
    scan_count: int = 0  # increases once every wait has retested its own condition
    needed_pes: tuple[frozenset[int], ...] = ()  # per wait: the PEs that must all act to end it
    waits_for_any_pe: bool = False


def find_blocked_pes(states: Mapping[int, WaitState]) -> set[int]:
    """Return the largest set of PEs whose waits all need a member. `states` has all live PEs."""

    def is_blocked(state: WaitState) -> bool:
        if state.waits_for_any_pe and len(blocked) < len(states):
            return False
        return all(not needed.isdisjoint(blocked) for needed in state.needed_pes)

    blocked = {pe for pe, state in states.items() if state.epoch}
    while wakeable := {pe for pe in blocked if not is_blocked(states[pe])}:
        blocked -= wakeable
    return blocked


class DeadlockDetector:
    """Confirms that a set of PEs stays blocked while each of their waits is retested.

    One reading proves nothing: the states are read one by one, and a PE whose wait has ended
    leaves a stale state behind. But the `scan_count` of a stale state stops.
    """

    def __init__(
        self,
        pe: int,
        remote_pes: Collection[int] = (),
        request_baseline: Callable[[int, int], None] = lambda pe, generation: None,
    ) -> None:
        """`request_baseline` makes a remote PE send its current state to `set_baseline`."""
        self._pe = pe
        self._remote_pes = remote_pes
        self._request_baseline = request_baseline
        self._generation = 0
        self._candidates: dict[int, WaitState] = {}
        self._baseline: dict[int, WaitState] = {}
        self._has_requested = False

    def update(self, states: Mapping[int, WaitState]) -> set[int]:
        """Return the deadlocked PEs if they include this PE, else an empty set."""
        blocked = find_blocked_pes(states)
        candidates = {pe: states[pe]._replace(scan_count=0) for pe in blocked}
        if self._pe not in blocked or candidates != self._candidates:
            self._generation += 1
            self._candidates, self._baseline, self._has_requested = candidates, {}, False
            return set()
        # The second equal reading is the first to show that the states held at the same time.
        baseline = self._baseline = self._baseline or {pe: states[pe] for pe in blocked}
        for pe in blocked:
            start, state = baseline[pe], states[pe]
            if state.epoch != start.epoch or state.scan_count - start.scan_count < _REQUIRED_SCANS:
                return set()
        if not self._has_requested and (remote_pes := blocked.intersection(self._remote_pes)):
            # A lagging replica shows old scans as new, so the remote PE provides the baseline.
            self._has_requested = True
            for pe in remote_pes:
                baseline[pe] = WaitState()
                self._request_baseline(pe, self._generation)
            return set()
        return blocked

    def set_baseline(self, pe: int, generation: int, state: WaitState) -> None:
        baseline = self._baseline  # read first, since another thread may be in `update`
        if generation == self._generation:
            baseline[pe] = state
