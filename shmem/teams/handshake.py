"""The exchange of buffer offsets between PEs that share no communicator yet.

Each pair of PEs exchanges numbered messages through two slots per direction. A PE posts message s
only after reading its peer's s - 1, which proves that the peer has read the overwritten s - 2.

Threads may create different teams concurrently, so a message names its team, and one for another
team is queued. A PE that reads a message and has none to post replies with an empty one.
"""

import ctypes
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from shmem.abi.layout import HandshakeSlot
from shmem.jit.library import get_core
from shmem.job.job import Job
from shmem.scheduling.wait import advance_counter, wait_for
from shmem.system.errors import MismatchError, ShmemError
from shmem.system.thread_states import has_other_user_threads

# `members_hash` is a team's hash, with these flags in its lowest bits.
_FROM_MAIN = 1
_FROM_ONLY_THREAD = 2  # the sender has no other thread that could create another team
_FLAGS = _FROM_MAIN | _FROM_ONLY_THREAD
_NOT_EMPTY = 4
_EMPTY = 0
# How long two main threads in different calls wait for other threads to make the matching calls.
_CONFLICT_TIMEOUT_SECONDS = 10.0
_CONFLICT_POLL_SECONDS = 0.001


@dataclass
class _PeerState:
    sent_count: int = 0
    read_count: int = 0
    unmatched: list[tuple[int, int]] = field(default_factory=list)  # (members_hash, comm_offset)


class TeamHandshake:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._peers = [_PeerState() for _ in range(job.n_pes)]
        self._in_progress: dict[tuple[int, ...], object] = {}
        self._lock = threading.RLock()  # never held while waiting

    def exchange(
        self, call: str, members: Sequence[int], timeout: float | None, offset: int
    ) -> list[int]:
        """Publish `offset` and return every member's. The caller must abort the job on an error."""
        team, token = tuple(members), object()
        if self._in_progress.setdefault(team, token) is not token:
            raise ShmemError(
                f"two threads of PE {self._job.pe} called {call} for PEs {list(team)} at once, so "
                "the other members cannot match the calls. Create such teams sequentially."
            )
        is_main = threading.current_thread() is threading.main_thread()
        flags = _FROM_MAIN * is_main | _FROM_ONLY_THREAD * (not has_other_user_threads())
        label = (hash(team) | _NOT_EMPTY) & ~_FLAGS | flags
        # Handshake in ascending PE order on all members, to avoid deadlock.
        peer_pes = sorted(set(team) - {self._job.pe})
        with self._lock:
            posted = {pe: self._post(pe, label, offset) for pe in peer_pes}
        offsets = {self._job.pe: offset}
        for pe, is_posted in posted.items():
            offsets[pe] = self._exchange_with(pe, call, team, label, offset, is_posted, timeout)
        del self._in_progress[team]
        return [offsets[pe] for pe in team]

    def _exchange_with(
        self,
        pe: int,
        call: str,
        team: tuple[int, ...],
        label: int,
        offset: int,
        is_posted: bool,
        timeout: float | None,
    ) -> int:
        job, peer = self._job, self._peers[pe]
        deadline = None
        conflict_timeout = min(timeout or math.inf, _CONFLICT_TIMEOUT_SECONDS)
        while True:
            with self._lock:
                is_posted = is_posted or self._post(pe, label, offset)
                unmatched = peer.unmatched if is_posted else []
                for index, (peer_label, _) in enumerate(unmatched):
                    if peer_label | _FLAGS == label | _FLAGS:
                        return unmatched.pop(index)[1]
                shared_flags = [peer_label & label & _FLAGS for peer_label, _ in unmatched]
                if any(flags & _FROM_MAIN for flags in shared_flags):
                    deadline = deadline or time.monotonic() + conflict_timeout
                else:
                    deadline = None
                if _FLAGS in shared_flags or (deadline and time.monotonic() > deadline):
                    job.fail(
                        MismatchError(
                            f"PE {job.pe} called {call} for PEs {list(team)}, but PE {pe} is "
                            "making another team. All members must name the same PEs in the same "
                            "order, and main threads must make their teams in the same order."
                        )
                    )
                if peer.read_count > peer.sent_count:
                    self._post(pe, _EMPTY, 0)
                sequence_number = peer.read_count + 1
            slot = self._get_slot(pe, job.pe, sequence_number)
            if deadline and job.atomics.load(ctypes.addressof(slot)) < sequence_number:
                job.check()
                time.sleep(_CONFLICT_POLL_SECONDS)
                continue
            condition = get_core().has_reached, ctypes.addressof(slot), sequence_number
            wait_for(job, f"{call}({list(team)})", [pe], *condition, timeout=timeout)
            with self._lock:
                if peer.read_count < sequence_number:  # else another thread has read it
                    if slot.members_hash != _EMPTY:
                        peer.unmatched.append((slot.members_hash, slot.comm_offset))
                    peer.read_count = sequence_number

    def _post(self, pe: int, label: int, offset: int) -> bool:
        """Post a message to `pe`. Return False if `pe` has not yet replied to the previous one."""
        job, peer = self._job, self._peers[pe]
        if peer.read_count < peer.sent_count:
            return False
        peer.sent_count += 1
        slot = self._get_slot(job.pe, pe, peer.sent_count)
        slot.members_hash, slot.comm_offset = label, offset
        advance_counter(job, ctypes.addressof(slot), peer.sent_count - slot.sequence_number, pe)
        job.transport.publish_handshake(pe, slot)
        return True

    def _get_slot(self, sender: int, receiver: int, sequence_number: int) -> HandshakeSlot:
        offset = self._job.layout.get_handshake_offset(sender, receiver, sequence_number)
        return HandshakeSlot.from_buffer(self._job.segment.buffer, offset)
