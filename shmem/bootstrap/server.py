"""The server side of the bootstrap, run by the launcher or by PE 0.

A round collects one `JoinRequest` from each PE, sends them a new segment, unlinks it once all have
mapped it, and starts the job. Any error fails the round for all of its PEs.
"""

import contextlib
import math
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from shmem.bootstrap import protocol
from shmem.bootstrap.channel import open_channel
from shmem.bootstrap.environment import format_multi_host_hint
from shmem.bootstrap.listener import Listener
from shmem.bootstrap.protocol import ErrorReply, JoinRequest
from shmem.memory.segment import Segment
from shmem.system import linux
from shmem.system.debug_pause import has_expired
from shmem.system.errors import BootstrapError
from shmem.system.settings import MAX_PES, MAX_SEGMENT_SIZE
from shmem.system.version import __version__

_MAX_PID = 1 << 22
_PAUSE_POLL_SECONDS = 0.05  # while a debugger prompt extends the timeout


@dataclass
class _Client:
    request: JoinRequest
    routing_id: bytes
    pidfd: int
    deadline: float
    has_mapped: bool = False


class Coordinator:
    """Takes over a listener and serves successive rounds on a background thread.

    With `single_round`, requests for a second round get no reply. Their senders retry when this
    coordinator closes, and so connect to the next one.
    """

    def __init__(
        self, n_pes: int, job_id: str, listener: Listener, *, single_round: bool = False
    ) -> None:
        self._n_pes = n_pes
        self._job_id = job_id
        self._single_round = single_round
        self._clients: dict[int, _Client] = {}
        self._previous_clients: dict[int, _Client] = {}
        self._segment: Segment | None = None
        self._pending_errors: dict[int, ErrorReply] = {}  # for late joiners of a failed round
        self._exit_error: ErrorReply | None = None
        self._has_served = False
        self._all_notified = threading.Event()
        self._is_open = True
        self._actions: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._action_lock = threading.RLock()

        with contextlib.ExitStack() as resources:
            with listener.socket:
                self._channel = resources.enter_context(open_channel(listener.resolved))
                self._channel.socket.setsockopt(zmq.USE_FD, listener.socket.fileno())
                self._channel.socket.bind(str(listener.resolved))
                listener.socket.detach()  # ZeroMQ closes it
            self.address = listener.address
            self._doorbell = os.eventfd(0)
            self._resources = resources.pop_all()
        self._thread = threading.Thread(
            target=self._serve, args=[self._doorbell], name="shmem-coordinator", daemon=True
        )
        self._thread.start()

    def notify_pe_exit(self, pe: int, reason: str) -> None:
        """Fail this round and all later ones. `reason` follows "PE 3", as in "exited with 1"."""
        self._submit_action(lambda: self._handle_exit(pe, reason))

    def wait_for_late_joiners(self, seconds: float) -> None:
        """After a failed round, wait up to `seconds` until all late joiners have the error."""
        if self._pending_errors:
            self._all_notified.wait(seconds)

    def close(self) -> None:
        """Fail a round in progress and free the address."""
        with self._action_lock:
            self._submit_action(self._stop)
            doorbell, self._doorbell = self._doorbell, -1
        self._thread.join()
        if doorbell >= 0:
            os.close(doorbell)

    def _submit_action(self, action: Callable[[], None]) -> None:
        with self._action_lock:
            if self._doorbell >= 0:
                self._actions.put(action)
                os.eventfd_write(self._doorbell, 1)

    # Everything below runs on the coordinator's thread.

    def _serve(self, doorbell: int) -> None:
        with self._resources:
            try:
                while self._is_open:
                    self._poll_once(doorbell)
            except OSError as error:
                self._fail(ErrorReply(f"the bootstrap's coordinator failed: {error}"))
            finally:
                self._end_round()
                self._set_previous_clients({})

    def _poll_once(self, doorbell: int) -> None:
        poller = zmq.Poller()
        socket = self._channel.socket
        for source in (socket, doorbell, *(each.pidfd for each in self._clients.values())):
            poller.register(source, zmq.POLLIN)
        first = min(self._clients.values(), key=lambda client: client.deadline, default=None)
        deadline = first.deadline if first else math.inf
        ready = protocol.poll_events(poller, max(deadline - time.monotonic(), _PAUSE_POLL_SECONDS))
        dead = [client.request for client in self._clients.values() if client.pidfd in ready]
        if dead:
            self._fail(_make_exit_error(dead[0]), notify_late_joiners=True)
        elif socket in ready:
            for received in self._channel.receive():
                self._handle_message(*received)
        if doorbell in ready:
            os.eventfd_read(doorbell)
            while not self._actions.empty():
                self._actions.get()()
        if first and self._clients and has_expired(first.deadline, first.request.timeout):
            self._fail(self._make_timeout_error(first.request.timeout))

    def _handle_message(
        self, routing_id: bytes, message: protocol.Message | None, uid: int | None
    ) -> None:
        client = {each.routing_id: each for each in self._clients.values()}.get(routing_id)
        if client is None:
            if isinstance(message, JoinRequest) and _is_valid_request(message):
                self._handle_join(routing_id, message if uid is None else message._replace(uid=uid))
        elif isinstance(message, protocol.MapAck):
            self._handle_map_ack(client)
        elif isinstance(message, ErrorReply):
            reason = f"PE {client.request.pe} left the bootstrap: {message.reason}"
            self._fail(ErrorReply(reason, message.blames_peer))

    def _handle_join(self, routing_id: bytes, request: JoinRequest) -> None:
        new_client = routing_id, request
        if error := self._find_join_error(request):
            self._channel.send(routing_id, error)
        elif request.pe in self._pending_errors:
            self._channel.send(routing_id, self._pending_errors.pop(request.pe))
            if not self._pending_errors:
                self._all_notified.set()
        elif self._single_round and self._has_served:
            return
        elif (client := self._clients.get(request.pe)) and _is_retry(request, client.request):
            self._handle_retry(client, routing_id, request)
        elif conflict := self._find_conflict(request):
            self._fail(ErrorReply(conflict), notify_late_joiners=True, new_client=new_client)
        elif (pidfd := linux.open_pidfd(request.pid)) is None:
            self._fail(_make_exit_error(request), notify_late_joiners=True, new_client=new_client)
        else:
            deadline = time.monotonic() + request.seconds_left
            self._clients[request.pe] = _Client(request, routing_id, pidfd, deadline)
            self._channel.send(routing_id, protocol.JoinAck())
            if len(self._clients) == self._n_pes:
                self._send_segment_info(request.segment_size)

    def _handle_retry(self, client: _Client, routing_id: bytes, request: JoinRequest) -> None:
        """Move `client` to its latest connection.

        ZeroMQ reconnects by itself, so a request for the previous coordinator can arrive here. Its
        sender sees only the disconnection, and joins again.
        """
        if request.seconds_left < client.request.seconds_left:
            client.request, client.routing_id = request, routing_id
            self._channel.send(routing_id, protocol.JoinAck())
            if self._segment:
                self._channel.send(routing_id, protocol.SegmentInfo(self._segment.path))

    def _find_join_error(self, request: JoinRequest) -> ErrorReply | None:
        """Return an error that rejects `request` without failing the round, or None."""
        if request.job_id != self._job_id:
            return ErrorReply(f"{self.address} is in use by another job (SHMEM_JOB_ID differs)")
        is_local = self.address.port is None or request.host_id == linux.get_host_id()
        if request.uid != os.geteuid() and is_local:
            return ErrorReply(f"{self.address} is in use by another user's job")
        owner = self._previous_clients.get(request.pe)
        known_pids = (client.request.pid for client in self._previous_clients.values())
        if owner and request.pid not in known_pids and not linux.wait_readable([owner.pidfd], 0):
            pid, pe = owner.request.pid, request.pe
            return ErrorReply(f"process {pid} is already PE {pe}; a subprocess is not a PE")
        return self._exit_error

    def _find_conflict(self, request: JoinRequest) -> str | None:
        """Return the reason why `request` and the other PEs cannot form a job, or None."""
        pe = f"PE {request.pe}"
        if request.version != __version__:
            return f"versions differ: {pe} runs shmem {request.version}, the job {__version__}"
        if request.host_id != linux.get_host_id():
            hint = format_multi_host_hint(self._n_pes)
            return f"{pe} is on another host ({request.host_name}). {hint}"
        if request.pid_namespace != linux.get_pid_namespace():
            return f"{pe} is in another pid namespace; all PEs must run in one container"
        if request.n_pes != self._n_pes:
            return f"PE counts differ: {pe} expects {request.n_pes} PEs, the job has {self._n_pes}"
        if duplicate := self._clients.get(request.pe):
            return f"two processes claim to be {pe}: pids {duplicate.request.pid} and {request.pid}"
        other = next((client.request for client in self._clients.values()), request)
        for subject, size, other_size in (
            ("heap sizes", request.heap_size, other.heap_size),
            ("settings for the segment's size", request.segment_size, other.segment_size),
        ):
            if size != other_size:
                return f"{subject} differ: {pe} has {size} bytes, PE {other.pe} has {other_size}"
        return None

    def _send_segment_info(self, size: int) -> None:
        try:
            self._segment = Segment.create(size)
        except BootstrapError as error:
            self._fail(ErrorReply(str(error)))
            return
        for client in self._clients.values():
            self._channel.send(client.routing_id, protocol.SegmentInfo(self._segment.path))

    def _handle_map_ack(self, client: _Client) -> None:
        if self._segment is None or self._segment.read_pid(client.request.pe) != client.request.pid:
            self._fail(ErrorReply(f"PE {client.request.pe} did not map the job's shared memory"))
            return
        client.has_mapped = True
        if all(other.has_mapped for other in self._clients.values()):
            clients = self._end_round()
            requests = [clients[pe].request for pe in range(self._n_pes)]
            pids = [request.pid for request in requests]
            quota = min(request.cpu_quota for request in requests)
            usable, own = divide_cores([request.cpus for request in requests], quota)
            for pe, each in clients.items():
                self._channel.send(each.routing_id, protocol.StartJob(pids, usable, own[pe]))
            self._set_previous_clients(clients)

    def _make_timeout_error(self, seconds: float) -> ErrorReply:
        absent = [pe for pe in range(self._n_pes) if pe not in self._clients]
        missing = absent or [pe for pe, client in self._clients.items() if not client.has_mapped]
        names = ", ".join(f"PE {pe}" for pe in sorted(missing))
        return ErrorReply(f"timed out after {seconds:g} s at {self.address}; missing: {names}")

    def _handle_exit(self, pe: int, reason: str) -> None:
        reply = ErrorReply(f"PE {pe} {reason}, so the job cannot start", blames_peer=True)
        self._exit_error = self._exit_error or reply
        self._fail(self._exit_error)

    def _stop(self) -> None:
        server_name = "PE 0" if self._single_round else "the launcher"
        self._fail(ErrorReply(f"{server_name} left the bootstrap", blames_peer=True))
        self._is_open = False

    def _fail(
        self,
        reply: ErrorReply,
        notify_late_joiners: bool = False,
        new_client: tuple[bytes, JoinRequest] | None = None,
    ) -> None:
        clients = self._end_round()
        present = [(client.routing_id, client.request) for client in clients.values()]
        present += [new_client] if new_client else []
        if notify_late_joiners:
            expected = max(self._n_pes, *(request.n_pes for _, request in present))
            late_pes = set(range(expected)) - {request.pe for _, request in present}
            self._pending_errors = dict.fromkeys(late_pes, reply)
        for routing_id, _ in present:
            self._channel.send(routing_id, reply)
        for client in clients.values():
            os.close(client.pidfd)

    def _end_round(self) -> dict[int, _Client]:
        if self._segment:
            self._segment.unlink()
            self._segment.close()
        clients, self._clients, self._segment = self._clients, {}, None
        self._has_served = True
        return clients

    def _set_previous_clients(self, clients: dict[int, _Client]) -> None:
        for client in self._previous_clients.values():
            os.close(client.pidfd)
        self._previous_clients = clients


def divide_cores(masks: list[list[int]], quota: int) -> tuple[int, list[int]]:
    """Return the job's usable core count and each PE's share. A shared CPU is split evenly."""
    users = Counter(cpu for mask in masks for cpu in mask)
    usable = max(1, min(len(users), quota))
    shares = (math.fsum(1 / users[cpu] for cpu in mask) * usable / len(users) for mask in masks)
    return usable, [max(1, math.floor(round(share, 6))) for share in shares]


def _is_retry(request: JoinRequest, earlier: JoinRequest) -> bool:
    return request._replace(seconds_left=earlier.seconds_left) == earlier


def _is_valid_request(request: JoinRequest) -> bool:
    return (
        0 <= request.pe < request.n_pes <= MAX_PES
        and 0 < request.segment_size <= MAX_SEGMENT_SIZE
        and 0 < request.pid <= _MAX_PID
        and bool(request.cpus)
        and not math.isnan(request.seconds_left)
    )


def _make_exit_error(request: JoinRequest) -> ErrorReply:
    reason = f"PE {request.pe} (pid {request.pid}) died during the bootstrap"
    return ErrorReply(reason, blames_peer=True)
