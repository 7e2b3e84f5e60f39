"""Detection of waits that can never end: finalized peers, deadlocks and timeouts."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from ctypes import addressof
from dataclasses import dataclass, field
from functools import lru_cache

from shmem.abi.layout import PeState, PublishedWaits
from shmem.job.deadlock import DeadlockDetector, WaitState
from shmem.job.status import JobStatus
from shmem.job.transport import Transport
from shmem.system.debug_pause import has_expired
from shmem.system.errors import DeadlockError, PeerError, WaitTimeoutError, format_pes
from shmem.system.thread_states import BlockedThread, find_blocked_threads, get_busy_runtime_threads
from shmem.system.user_frames import CallSite, find_call_site

_POLL_SECONDS = 0.002
# A wait is registered when it returns to Python, which it does every 50 ms.
_REGISTRATION_SECONDS = 0.06
_UNWIND_TIMEOUT_SECONDS = 1.0


@dataclass(eq=False)
class PendingWait:
    """One thread's wait for one condition."""

    call: str
    # Returns the PEs that must act: an empty list for a local wait, None if any PE could end it.
    needs: Callable[[], list[int] | None]
    is_over: Callable[[], bool]
    timeout: float | None = None  # in place of SHMEM_TIMEOUT
    started: float = field(default_factory=time.monotonic)
    call_site: CallSite = field(default_factory=find_call_site)
    check_count: int = 0
    finalized: set[int] = field(default_factory=set)  # as of the previous check
    has_warned: bool = False
    cancel: Callable[[], None] | None = None  # called in place of reporting a deadlock

    def __str__(self) -> str:
        needed_pes = self.needs()
        suffix = f" for {format_pes(needed_pes)}" if needed_pes else ""
        return self.call_site.describe(self.call) + suffix


class WaitMonitor:
    """Each long wait calls `check_wait` about every 50 ms, and the peer monitor calls `scan`.

    The two share no lock, so a signal handler that delays one thread delays no other.
    """

    def __init__(self, job: JobStatus, transport: Transport) -> None:
        self._job = job
        self._waits: dict[PendingWait, int] = {}  # with the ident of the waiting thread
        # Returns whether any PE could wake this PE, regardless of the PEs that its waits need.
        self.depends_on_any_pe: Callable[[], bool] = lambda: False
        self._snapshot: object = None  # of the waits and threads of the current epoch
        self._epoch = self._scan_count = 0
        self._check_counts: dict[PendingWait, int] = {}  # when `_scan_count` last changed
        remote_pes = transport.replicated_pes
        self._detector = DeadlockDetector(job.pe, remote_pes, transport.request_baseline)

    def check_wait(self, wait: PendingWait) -> None:
        """Raise if `wait`, whose condition has just tested false, can no longer end."""
        self._register(wait)
        self._job.check_during_call()
        self._check_finalized_peers(wait)
        self.check_timeout(wait)

    def _register(self, wait: PendingWait) -> None:
        self._waits[wait] = threading.get_ident()
        wait.check_count += 1

    def _get_current_waits(self) -> dict[PendingWait, int]:
        for wait in self._waits.copy():
            if wait.is_over():
                self._waits.pop(wait, None)
        # A signal handler's wait hides the one that it interrupted.
        innermost = {ident: wait for wait, ident in self._waits.copy().items()}
        return {wait: ident for ident, wait in innermost.items()}

    def drain_background_work(self, call: str) -> None:
        """Wait for streams and committed rounds, unless they depend on the caller's next steps."""
        job, is_over = self._job, threading.Event()
        wait = PendingWait(call, list, is_over.is_set, cancel=is_over.set)
        initial_check_counts: dict[PendingWait, int] = {}

        def is_busy() -> bool:
            busy_work = [work for work in job.background.copy() if work.is_busy]
            if not busy_work or any(getattr(work, "shuts_down_first", False) for work in busy_work):
                return bool(busy_work)
            # A queue's thread that has retested its wait for a commit has run all committed rounds.
            idle_idents = {
                ident
                for other, ident in self._get_current_waits().items()
                if other.needs() == []
                and other.check_count
                > initial_check_counts.setdefault(other, other.check_count) + 1
            }
            return any(thread.ident not in idle_idents for thread in get_busy_runtime_threads())

        try:
            while not (job.has_failed or job.has_ended or is_over.is_set()) and is_busy():
                self._register(wait)
                time.sleep(_POLL_SECONDS)
        finally:
            is_over.set()

    def wait_for_failed_calls(self) -> None:
        """Let other threads raise the job's failure before a new job changes `RuntimeState`."""
        time.sleep(_REGISTRATION_SECONDS)
        deadline, ident = time.monotonic() + _UNWIND_TIMEOUT_SECONDS, threading.get_ident()
        while set(self._get_current_waits().values()) - {ident} and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _check_finalized_peers(self, wait: PendingWait) -> None:
        # A PE may do its part and then finalize, so fail only if the previous check saw that too.
        needed_pes = (wait.finalized and wait.needs()) or []
        if finalized_pes := [pe for pe in needed_pes if pe in wait.finalized]:
            self._job.fail(
                PeerError(
                    f"{format_pes(finalized_pes)} finalized or exited while PE {self._job.pe} "
                    f"waits in {wait}. Every member must make the call before it finalizes."
                )
            )
        wait.finalized = set(self._job.list_finalized_pes())

    def check_timeout(self, wait: PendingWait) -> None:
        def has_lasted(seconds: float) -> bool:
            # A wait that needs no PE is for a stream of this PE, whose own waits are checked.
            return has_expired(wait.started + seconds, seconds) and wait.needs() != []

        settings = self._job.settings
        timeout = wait.timeout or settings.timeout
        if timeout is not None and has_lasted(timeout):
            setting = "the team's timeout" if wait.timeout else "SHMEM_TIMEOUT"
            raise WaitTimeoutError(
                f"PE {self._job.pe} reached its timeout of {timeout:g} s in {wait}. Find out what "
                f"delays the call, or raise {setting}."
            )
        if not wait.has_warned and has_lasted(settings.slow_wait_notice):
            wait.has_warned, elapsed = True, time.monotonic() - wait.started
            sys.stderr.write(f"shmem: PE {self._job.pe} has waited {elapsed:.0f} s in {wait}\n")

    def scan(self) -> bool:
        """Publish this PE's state and report any deadlock. Return whether this PE is blocked."""
        job, waits = self._job, self._get_current_waits()
        threads = None
        # A PE that is blocked outside shmem matters only once another PE waits.
        if not job.has_failed and (
            waits or (any(job.blocked_words) and any(map(self.load_state_word, self._list_peers())))
        ):
            threads = find_blocked_threads(set(waits.values()))
        if threads is None:
            self._snapshot = None
            job.atomics.exchange(self._get_state_address(job.pe), 0)
            self._detector.update({})
            return False
        self._publish(list(waits), threads)
        if waits and self._scan_count:  # while its waits change, this PE is in no deadlock
            states = {pe: self._read_state(pe) for pe in (job.pe, *self._list_peers())}
            if deadlocked_pes := self._detector.update(states):
                self._resolve_deadlock(sorted(deadlocked_pes), list(waits))
        return True

    def _list_peers(self) -> list[int]:
        job = self._job
        return sorted(set(range(job.n_pes)).difference([job.pe], job.list_finalized_pes()))

    def _get_state_address(self, pe: int) -> int:
        return addressof(self._job.states[pe]) + PeState.blocked_state.offset

    def _publish(self, waits: list[PendingWait], threads: list[BlockedThread]) -> None:
        needs = [wait.needs() for wait in waits]
        depends_on_any_pe = self.depends_on_any_pe()
        snapshot = waits, needs, threads, depends_on_any_pe
        check_counts = {wait: wait.check_count for wait in waits}
        if snapshot != self._snapshot:
            self._snapshot, self._check_counts = snapshot, check_counts
            self._epoch, self._scan_count = self._epoch + 1, 0
            state = self._job.states[self._job.pe]
            record, capacity = state.waits, len(state.waits.needed_masks)
            masks = {sum(1 << pe for pe in set(needed_pes)) for needed_pes in needs if needed_pes}
            state.waits_for_any_pe = None in needs or depends_on_any_pe or len(masks) > capacity
            for slot, mask in zip(record.needed_masks, masks, strict=False):
                slot[:] = mask.to_bytes(len(slot), "little")
            record.mask_count = min(len(masks), capacity)
            record.is_cancellable = any(wait.cancel for wait in waits)
            calls = [*map(str, waits), *filter(None, (thread.description for thread in threads))]
            text = "; ".join(calls).encode(errors="replace")
            record.description = text[: PublishedWaits.description.size - 1]
        elif all(check_counts[wait] > self._check_counts[wait] for wait in waits):
            self._check_counts = check_counts
            self._scan_count += 1
        word = self._epoch << 32 | self._scan_count
        self._job.atomics.exchange(self._get_state_address(self._job.pe), word)

    def _read_state(self, pe: int) -> WaitState:
        if not (word := self.load_state_word(pe)):
            return WaitState()
        state = self._job.states[pe]
        masks = state.waits.needed_masks[: state.waits.mask_count]
        needed_pes = tuple(_decode_mask(bytes(mask)) for mask in masks)
        return WaitState(word >> 32, word & 0xFFFFFFFF, needed_pes, bool(state.waits_for_any_pe))

    def load_state_word(self, pe: int) -> int:
        """Return the epoch and scan count that `pe` published, or 0 if `pe` is running."""
        return self._job.atomics.load(self._get_state_address(pe))

    def set_baseline(self, pe: int, generation: int, word: int) -> None:
        self._detector.set_baseline(pe, generation, WaitState(word >> 32, word & 0xFFFFFFFF))

    def _resolve_deadlock(self, pes: list[int], waits: list[PendingWait]) -> None:
        job = self._job
        states = {pe: job.states[pe] for pe in pes}
        if any(state.waits.is_cancellable for state in states.values()):
            for wait in waits:
                if wait.cancel:
                    wait.cancel()
            return
        waiting_pes = defaultdict(list)
        for pe, state in states.items():
            waiting_pes[state.waits.description.decode(errors="replace")].append(pe)
        calls = "".join(
            f"\n  {format_pes(group)} {'waits' if len(group) == 1 else 'wait'} in {description}"
            for description, group in waiting_pes.items()
        )
        finalized = job.list_finalized_pes()
        if finalized and any(state.waits_for_any_pe for state in states.values()):
            problem = f"{format_pes(finalized)} finalized or exited, and no remaining PE can end"
            job.report(PeerError(f"{problem} these waits:{calls}"))
        else:
            subject = "every PE" if len(pes) + len(finalized) == job.n_pes else "each PE below"
            problem = f"{subject} waits and nothing can wake any of them"
            job.report(DeadlockError(f"{problem}. Check these calls' order:{calls}"))


@lru_cache(1024)
def _decode_mask(mask: bytes) -> frozenset[int]:
    bits = int.from_bytes(mask, "little")
    return frozenset(pe for pe in range(bits.bit_length()) if bits >> pe & 1)
