"""A PE's side of the bootstrap. PE 0 also hosts the coordinator, unless a launcher does."""

import contextlib
import math
import os
import struct
import time
from collections.abc import Callable, Iterator

import zmq

from shmem.bootstrap import protocol
from shmem.bootstrap.channel import Channel, ReceivedMessage, open_channel
from shmem.bootstrap.environment import RankInfo, format_multi_host_hint
from shmem.bootstrap.listener import AddressInUseError, open_listener, resolve_address
from shmem.bootstrap.protocol import StartJob
from shmem.bootstrap.server import Coordinator
from shmem.memory.segment import Segment
from shmem.system import linux
from shmem.system.debug_pause import has_expired
from shmem.system.errors import BootstrapError, PeerError, ShmemError
from shmem.system.interrupts import defer_signals
from shmem.system.version import __version__

_NO_QUOTA = 1 << 30
_RECONNECT_MILLISECONDS = 2
_MAX_RECONNECT_MILLISECONDS = 16
_LINGER_MILLISECONDS = 100
_INTERRUPT_SECONDS = 0.05
# A listener that fails this many handshakes in a row is some other program.
_MAX_HANDSHAKE_ATTEMPTS = 3
_HANDSHAKE_SECONDS = 1.0
# How long PE 0 waits for an unresponsive coordinator, such as the last job's, to free the address.
_BIND_TIMEOUT_SECONDS = 5.0
# The coordinator knows which PEs are missing, so a PE waits this much longer for its error reply.
_REPLY_TIMEOUT_SECONDS = 1.0
# How long PE 0 keeps the address after a failure, for PEs that are still starting.
_LATE_JOIN_SECONDS = {BootstrapError: 2.0, PeerError: 0.5}

_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
# The header of a zmq_socket_monitor message. Importing pyzmq's own parser would load asyncio.
_EVENT = struct.Struct("=H")


class BootstrapClient:
    """One PE's attempt to join a job."""

    def __init__(
        self,
        rank_info: RankInfo,
        heap_size: int,
        segment_size: int,
        cpu_quota: int | None,
        timeout: float,
        on_mapped: Callable[[Segment], None],
    ) -> None:
        if rank_info.address is None:
            raise ValueError(f"a job of {rank_info.n_pes} PEs needs an address")
        self._rank_info = rank_info
        self._on_mapped = on_mapped
        self._address = rank_info.address
        self._resolved = resolve_address(rank_info.address)
        self._server_name = "the launcher" if rank_info.launcher_holds_address else "PE 0"
        self._deadline = time.monotonic() + timeout
        self._failed_handshakes = 0
        self._is_acknowledged = False
        self._routing_id = b""
        self._inbound: list[ReceivedMessage] = []  # received and not yet handled
        self._join_request = protocol.JoinRequest(
            version=__version__,
            job_id=rank_info.job_id,
            pe=rank_info.pe,
            n_pes=rank_info.n_pes,
            heap_size=heap_size,
            segment_size=segment_size,
            host_id=linux.get_host_id(),
            host_name=os.uname().nodename,
            pid_namespace=linux.get_pid_namespace(),
            uid=os.geteuid(),
            pid=os.getpid(),
            cpus=linux.get_usable_cpus(),
            cpu_quota=cpu_quota or _NO_QUOTA,
            timeout=float(timeout),
            seconds_left=float(timeout),
        )

    def join_job(self) -> tuple[Segment, StartJob]:
        """Run one round of the bootstrap."""
        # Ctrl-C inside pyzmq can leak a socket, and its context then never closes.
        with defer_signals() as self._run_signal_handlers:
            return self._join_job()

    def _join_job(self) -> tuple[Segment, StartJob]:
        info = self._rank_info
        if info.pe != 0 or info.launcher_holds_address:
            return self._connect_with_retries(self._deadline)
        bind_deadline = min(self._deadline, time.monotonic() + _BIND_TIMEOUT_SECONDS)
        while True:
            try:
                listener = open_listener(self._address)
                break
            except AddressInUseError:
                if self._failed_handshakes or time.monotonic() >= bind_deadline:
                    raise
            # Report the conflict to a duplicate PE 0, or wait for the last job's PE 0 to close.
            if joined := self._connect_once(bind_deadline):
                return joined
        coordinator = Coordinator(info.n_pes, info.job_id, listener, single_round=True)
        with contextlib.closing(coordinator):
            try:
                return self._connect_with_retries(self._deadline + _REPLY_TIMEOUT_SECONDS)
            except (BootstrapError, PeerError) as error:
                for _ in range(round(_LATE_JOIN_SECONDS[type(error)] / _INTERRUPT_SECONDS)):
                    coordinator.wait_for_late_joiners(_INTERRUPT_SECONDS)
                    self._run_signal_handlers()
                raise

    def _connect_with_retries(self, deadline: float) -> tuple[Segment, StartJob]:
        while not (joined := self._connect_once(deadline)):
            if self._failed_handshakes >= _MAX_HANDSHAKE_ATTEMPTS:
                raise BootstrapError(
                    f"{self._address} is already in use: the port is taken by another program"
                )
            if time.monotonic() >= deadline:
                raise self._make_timeout_error()
        return joined

    def _connect_once(self, deadline: float) -> tuple[Segment, StartJob] | None:
        """Connect once. Return None on a disconnection or at `deadline`, if no reply came."""
        with open_channel(self._resolved) as channel:
            socket = channel.socket
            socket.linger = 0
            socket.reconnect_ivl = _RECONNECT_MILLISECONDS
            socket.reconnect_ivl_max = _MAX_RECONNECT_MILLISECONDS
            with socket.get_monitor_socket(_EVENTS) as monitor:
                try:
                    socket.connect(str(self._resolved))
                    replies = self._receive_replies(channel, monitor, deadline)
                    return self._run_handshake(channel, replies)
                finally:
                    socket.disable_monitor()

    def _run_handshake(
        self, channel: Channel, replies: Iterator[protocol.Message | None]
    ) -> tuple[Segment, StartJob] | None:
        segment = None
        try:
            for reply in replies:
                if isinstance(reply, protocol.JoinAck):
                    self._is_acknowledged = True
                elif isinstance(reply, protocol.SegmentInfo):
                    try:
                        segment = Segment.attach(reply.path, self._join_request.segment_size)
                    except BootstrapError as error:
                        if self._inbound or channel.socket.poll(_LINGER_MILLISECONDS):
                            continue  # the round failed and unlinked the segment: read the error
                        if not os.path.exists(reply.path):
                            raise self._make_remote_host_error(error) from None
                        raise
                    self._on_mapped(segment)
                    segment.write_pid(self._rank_info.pe)
                    channel.send(self._routing_id, protocol.MapAck())
                elif isinstance(reply, StartJob) and segment:
                    return segment, reply
                elif isinstance(reply, protocol.ErrorReply):
                    raise (PeerError if reply.blames_peer else BootstrapError)(reply.reason)
                else:
                    # Retrying a closed port in the ephemeral range can connect a socket to itself.
                    self._failed_handshakes += 1
                    break
        except BaseException as error:
            if segment:
                segment.unlink()  # the coordinator may have been killed
            reason = str(error) if isinstance(error, ShmemError) else repr(error)
            channel.socket.linger = _LINGER_MILLISECONDS if self._is_acknowledged else 0
            if self._routing_id:
                blames_peer = not isinstance(error, BootstrapError)
                channel.send(self._routing_id, protocol.ErrorReply(reason, blames_peer))
            raise
        return None

    def _receive_replies(
        self, channel: Channel, monitor: zmq.Socket, deadline: float
    ) -> Iterator[protocol.Message | None]:
        """Send `JoinRequest` once the coordinator is ready, and yield its later messages."""
        poller = zmq.Poller()
        poller.register(channel.socket, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        self._routing_id, self._inbound = b"", []
        has_launcher = self._rank_info.launcher_holds_address
        handshake_deadline = math.inf
        while True:
            while self._inbound:
                routing_id, message, _ = self._inbound.pop(0)
                if isinstance(message, protocol.Ready) and not self._routing_id:
                    # ZeroMQ reconnects by itself, so queued events are of earlier connections.
                    while monitor.poll(0):
                        monitor.recv_multipart()
                    self._routing_id, handshake_deadline = routing_id, math.inf
                    seconds_left = self._deadline - time.monotonic()
                    channel.send(routing_id, self._join_request._replace(seconds_left=seconds_left))
                else:
                    yield message
            # A launcher's address belongs to this job, so its handshake has no timeout.
            if channel.is_connected and not (self._routing_id or has_launcher):
                handshake_deadline = min(handshake_deadline, time.monotonic() + _HANDSHAKE_SECONDS)
            limit = self._deadline + _REPLY_TIMEOUT_SECONDS if self._is_acknowledged else deadline
            ready = protocol.poll_events(poller, _INTERRUPT_SECONDS)
            self._run_signal_handlers()
            # Poll again, so that a final message is read before the disconnection that follows it.
            if channel.socket.poll(0):
                self._inbound = channel.receive()
                continue
            event = _EVENT.unpack_from(monitor.recv_multipart()[0])[0] if monitor in ready else None
            if event is not None and (self._is_acknowledged or has_launcher):
                raise PeerError(f"{self._server_name} at {self._address} died during the bootstrap")
            # PE 0 does not wait for a listener, since it can bind the address itself.
            has_ended = event == zmq.EVENT_DISCONNECTED or (event and self._rank_info.pe == 0)
            if has_ended or time.monotonic() >= handshake_deadline:
                self._failed_handshakes = 0 if self._routing_id else self._failed_handshakes + 1
                return
            if time.monotonic() >= limit:
                if not self._is_acknowledged:
                    return
                if has_expired(limit, self._join_request.timeout + _REPLY_TIMEOUT_SECONDS):
                    raise self._make_timeout_error()

    def _make_remote_host_error(self, error: BootstrapError) -> BootstrapError:
        return BootstrapError(
            f"PE {self._join_request.pe} on {self._join_request.host_name} shares no memory "
            f"with {self._server_name}: {error}. {format_multi_host_hint(self._join_request.n_pes)}"
        )

    def _make_timeout_error(self) -> BootstrapError:
        return BootstrapError(
            f"timed out after {self._join_request.timeout:g} s at {self._address}; "
            f"missing: {self._server_name}, which does not answer there"
        )
