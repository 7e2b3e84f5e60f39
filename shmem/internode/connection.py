"""A PE's connection to the remote PEs, on which it calls functions through active messages.

Every host's segment has the whole job's layout. A remote PE's part is a replica, which only
messages write. A thread that expects a message polls for it. The progress thread polls at all other
times, and continues after `finalize` until every PE has finalized.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmem.internode.active_messages import ActiveMessageChannel, Part, sleep_with_backoff
from shmem.internode.eager import EagerChannel
from shmem.internode.leaders import LeaderNetwork
from shmem.internode.replication import StateReplicator
from shmem.internode.window import Window
from shmem.job.job import Job
from shmem.job.wait_monitor import PendingWait, format_pes
from shmem.scheduling.wait import advance_counter, wait_for_count
from shmem.system.error_scope import call_on_error
from shmem.system.errors import GlobalExit
from shmem.system.thread_states import mark_idle_thread

# A thread that expects a message polls for this long; then the progress thread takes over.
_BUSY_POLL_SECONDS = 0.02
_BACKOFF_SECONDS = 2e-3
_ACK_INTERVAL_SECONDS = 0.01  # between acks, and between replications of this PE's state
_CLOSE_TIMEOUT_SECONDS = 3.0


@dataclass
class _RpcReply:
    is_received: ctypes.c_int64 = field(default_factory=ctypes.c_int64)
    value: Any = None


class MpiConnection:
    def __init__(
        self, mpi: Any, communicator: Any, hosts: Sequence[int], segment_address: int
    ) -> None:
        """Collective over `communicator`."""
        self.eager = EagerChannel(mpi, communicator)
        self.window = Window(mpi, communicator, self.eager, segment_address)
        self.leaders = LeaderNetwork(mpi, communicator, self.eager)
        self.hosts = hosts  # by PE; a host is identified by its first PE
        self._communicator = communicator
        self._channel = ActiveMessageChannel(mpi, communicator, segment_address)
        self.lock = threading.RLock()  # held while a message is handled
        # By PE: how many sent messages it has acknowledged, and how many this PE has acknowledged.
        self._acked_counts, self._sent_ack_counts = np.zeros((2, len(hosts)), np.int64)
        self._pending_replies: dict[int, _RpcReply] = {}  # by `id`
        self._polled_at = 0.0
        self.is_open = True
        self._progress_thread = threading.Thread(
            target=self._run_progress_loop, name="shmem-mpi-progress", daemon=True
        )

    def start(self, job: Job) -> None:
        self.job = job
        self.eager.start(job)
        mark_idle_thread(self._progress_thread, self._is_idle)
        self._progress_thread.start()

    def _is_idle(self) -> bool:
        self._track_exchanges()
        return self.is_quiescent

    def _track_exchanges(self) -> None:
        """Make `is_quiescent` false while a message of a leaders' exchange may be in flight.

        Its receiver cannot acknowledge it, since a deadlocked one never receives it. So an empty
        active message follows it on the same connection.
        """
        for group in list(self.leaders.groups.values()):
            group.report_receivers(lambda pe: self.send(pe, _handle_ping))

    @property
    def is_quiescent(self) -> bool:
        """Whether all that this PE sent has taken effect."""
        return not self._list_unacked_pes()

    def _list_unacked_pes(self) -> list[int]:
        return np.flatnonzero(self.eager.sent != self._acked_counts).tolist()

    def quiesce(self) -> None:
        """Wait until all sent messages are acknowledged, or the job has failed."""
        job = self.job
        self._track_exchanges()

        def is_over() -> bool:
            return self.is_quiescent or job.has_failed

        # The wait lists no needed PE, since a finalized PE still replies.
        call = f"finalize, for {format_pes(self._list_unacked_pes())}"
        wait = PendingWait(call, lambda: None, is_over)
        with call_on_error(job.abort):
            while not is_over():
                time.sleep(_BACKOFF_SECONDS)
                job.monitor.check_timeout(wait)

    def send(
        self,
        pe: int,
        function: Callable[..., None],
        *arguments: object,
        parts: Sequence[Part] = (),
        wakes: bool = True,
    ) -> None:
        """Have `pe` store `parts` and call `function(job, *arguments)`, in the order of sending.

        No deadlock is reported while a message with `wakes` is in flight.
        """
        with self.lock, call_on_error(self.job.abort):  # this or a queued message may be lost
            if wakes:
                self.eager.sync_window()
                self.eager.count_sent(pe)
            self._channel.send(pe, (function, arguments, wakes), parts)

    def call_remote(self, call: str, pe: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function(job, *arguments)` on `pe`, and return its result."""
        job, reply = self.job, _RpcReply()
        self._pending_replies[id(reply)] = reply
        self.send(pe, _handle_request, job.pe, id(reply), function, arguments)
        self.poll_briefly(lambda: bool(reply.is_received))
        # The wait lists no needed PE, since a finalized PE still replies.
        wait_for_count(job, f"{call} to PE {pe}", None, ctypes.addressof(reply.is_received), 1)
        return reply.value

    def poll_briefly(self, is_done: Callable[[], bool]) -> None:
        """Poll until `is_done` or a short timeout. The caller then waits in the executor."""
        deadline = time.monotonic() + _BUSY_POLL_SECONDS
        while True:
            self.poll()
            self._polled_at = time.monotonic()
            if (is_done() and not self._channel.is_busy) or self._polled_at > deadline:
                return
            os.sched_yield()

    def poll(self) -> bool:
        """Handle the received messages, and return whether there is traffic."""
        with self.lock:
            has_traffic = False
            try:
                self.eager.poll()
                for pe, (function, arguments, wakes) in self._channel.receive():
                    if wakes:
                        self.eager.sync_window()
                    function(self.job, *arguments)
                    if wakes:
                        self.eager.count_handled(pe)
                        has_traffic = True
            except BaseException as error:
                self.job.abort(error)  # a message may be lost
                raise
            return has_traffic or self._channel.is_busy

    def _run_progress_loop(self) -> None:
        replicator = StateReplicator(self.job, self.hosts, self.send)
        last_traffic_time = last_ack_time = time.monotonic()
        while not replicator.have_all_finalized():
            now = time.monotonic()
            if now - last_ack_time > _ACK_INTERVAL_SECONDS:
                last_ack_time = now
                self._send_acks()
                replicator.replicate_state(lambda: self.is_quiescent)
            if now - self._polled_at < _BACKOFF_SECONDS:
                time.sleep(_BACKOFF_SECONDS)
                continue
            try:
                if self.poll():
                    last_traffic_time = now
            except Exception:  # `poll` has failed the job, which must still be replicated
                if self.job.has_ended:
                    raise
            sleep_with_backoff(now - last_traffic_time)
        self.window.stop_accessing()
        while self.poll() | (not self.leaders.drain()):
            time.sleep(_BACKOFF_SECONDS)
        close_barrier = self._communicator.Ibarrier()
        while self.poll() | (not self.leaders.drain()) or not close_barrier.Test():
            time.sleep(_BACKOFF_SECONDS)
        self.eager.stop()
        self.leaders.free()
        self.window.free()
        self._communicator.Free()
        self.is_open = False

    def _send_acks(self) -> None:
        previous_counts, self._sent_ack_counts = self._sent_ack_counts, self.eager.handled.copy()
        for pe in np.flatnonzero(previous_counts != self._sent_ack_counts).tolist():
            self.send(pe, _handle_ack, self.job.pe, int(self._sent_ack_counts[pe]), wakes=False)

    @property
    def exit_status(self) -> int:
        """The exit status of the whole job, for use if the connection does not close."""
        failure = self.job.failure() if self._progress_thread.ident else None
        return failure.status if isinstance(failure, GlobalExit) else 1

    def wait_until_closed(self) -> bool:
        """Wait at exit. Return False if the job has failed and some PE does not finalize soon."""
        while self._progress_thread.is_alive() and not self.job.has_failed:
            self._progress_thread.join(_ACK_INTERVAL_SECONDS)
        if self._progress_thread.is_alive():
            self._progress_thread.join(_CLOSE_TIMEOUT_SECONDS)
        return not self.is_open


def get_connection(job: Job) -> MpiConnection:
    """Return the connection of `job`, whose transport must be an `MpiTransport`."""
    connection: MpiConnection = job.transport.connection  # type: ignore[attr-defined]
    return connection


def _handle_ping(job: Job) -> None:
    """Do nothing: the sender needs only the acknowledgement."""


def _handle_ack(job: Job, pe: int, count: int) -> None:
    get_connection(job)._acked_counts[pe] = count


def _handle_request(
    job: Job, caller: int, key: int, function: Callable[..., Any], arguments: tuple
) -> None:
    get_connection(job).send(caller, _handle_reply, key, function(job, *arguments))


def _handle_reply(job: Job, key: int, value: object) -> None:
    reply = get_connection(job)._pending_replies.pop(key)
    reply.value = value
    advance_counter(job, ctypes.addressof(reply.is_received))
