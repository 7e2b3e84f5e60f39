"""The relay of messages between hosts. The receiver's endpoint matches them as it does all others.

As on one host, a short message is sent eagerly, and a long one once a receive has matched it.
"""

import ctypes
from collections import Counter
from collections.abc import Callable

from shmem.abi.layout import CACHE_LINE, WORD, round_up
from shmem.abi.p2p import (
    INLINE_PAYLOAD_BYTES,
    MAX_EAGER_BYTES,
    MAX_UNEXPECTED_BYTES,
    SENDS,
    SYNCHRONOUS,
    Command,
    PacketHeader,
    PacketType,
    RequestState,
)
from shmem.internode.active_messages import Part
from shmem.internode.connection import get_connection
from shmem.job.job import Job
from shmem.p2p.endpoint import Endpoint, job_endpoint
from shmem.system.error_scope import call_on_error


class MpiEndpoint(Endpoint):
    """The connection's lock guards the fields of this class."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # Bytes of eager packets, by PE. While too many are unconsumed, every send is an RTS.
        self.sent_bytes: Counter[int] = Counter()
        self.credited_bytes: Counter[int] = Counter()
        self._returned_bytes: Counter[int] = Counter()
        self._sent_dtypes: set[tuple[int, int]] = set()

    def poll_other_hosts(self, is_done: Callable[[], bool] | None = None) -> None:
        if is_done:
            get_connection(self.job).poll_briefly(is_done)
        else:
            get_connection(self.job).poll()

    def relay_requests(self) -> None:
        job, connection = self.job, get_connection(self.job)
        with connection.lock, call_on_error(self.abort):  # a request may be lost
            self.state.needs_relay = False
            while address := self.run(Command.POP_RELAYED):
                record = RequestState.from_address(address)
                if record.mode & SENDS:
                    self._send_packet(address, record)
                else:
                    # A message that does not fit the target is matched, but does not move.
                    fits = record.nbytes <= record.capacity
                    offset = record.data - job.segment.address if fits else None
                    connection.send(record.pe, _send_payload, record.peer_request, address, offset)
            if self.state.needs_credits:
                self.state.needs_credits = False
                for pe, peer in enumerate(self.peers):
                    if (nbytes := peer.consumed_bytes) != self._returned_bytes[pe]:
                        self._returned_bytes[pe] = nbytes
                        connection.send(pe, _accept_credit, job.pe, nbytes)

    def _send_packet(self, address: int, send: RequestState) -> None:
        pe, nbytes = send.pe, send.nbytes
        has_credit = self.sent_bytes[pe] - self.credited_bytes[pe] < MAX_UNEXPECTED_BYTES
        is_eager = has_credit and nbytes <= MAX_EAGER_BYTES and not send.mode & SYNCHRONOUS
        kind = PacketType.EAGER if is_eager else PacketType.RTS
        packet = bytes(PacketHeader(kind, send.context, send.tag, send.dtype, nbytes, address))
        if is_eager and nbytes:
            packet = packet if nbytes <= INLINE_PAYLOAD_BYTES else packet.ljust(CACHE_LINE)
            packet += ctypes.string_at(send.data, nbytes)
        packet = packet.ljust(round_up(len(packet), CACHE_LINE))
        dtype = None
        if (pe, send.dtype) not in self._sent_dtypes:
            self._sent_dtypes.add((pe, send.dtype))
            dtype = {send.dtype: self.dtypes.pickles.get(send.dtype, b"")}
        get_connection(self.job).send(pe, _accept_packet, self.job.pe, packet, dtype)
        if is_eager:
            self.sent_bytes[pe] += len(packet)
            self.run(Command.COMPLETE, address)


def _get_endpoint(job: Job) -> MpiEndpoint:
    endpoint = job_endpoint.get(job)
    assert isinstance(endpoint, MpiEndpoint)
    return endpoint


def _accept_packet(job: Job, sender: int, packet: bytes, dtype: dict[int, bytes] | None) -> None:
    if job.has_ended:
        return
    endpoint = _get_endpoint(job)
    endpoint.dtypes.remote_pickles |= dtype or {}
    memory = (ctypes.c_int64 * (len(packet) // WORD)).from_buffer_copy(packet)
    endpoint.run(Command.ACCEPT_PACKET, sender, ctypes.addressof(memory))
    if endpoint.state.needs_relay:
        endpoint.relay_requests()


def _accept_credit(job: Job, receiver: int, nbytes: int) -> None:
    _get_endpoint(job).credited_bytes[receiver] = nbytes


def _list_parts(send: RequestState, offset: int) -> list[Part]:
    """Return the pieces of a source, for consecutive ranges of a target at `offset`."""
    if not send.allocation:
        return [(offset, ctypes.memoryview_at(send.data, send.nbytes))] if send.nbytes else []
    parts: list[Part] = []
    stop = offset + send.nbytes
    while offset < stop:
        address, nbytes = (ctypes.c_int64 * 2).from_address(send.allocation + 2 * WORD * len(parts))
        parts.append((offset, ctypes.memoryview_at(address, nbytes)))
        offset += nbytes
    return parts


def _send_payload(job: Job, send: int, receive: int, target_offset: int | None) -> None:
    """Send from the source straight into the target. Both stay alive until they are done."""
    record = RequestState.from_address(send)
    parts = [] if target_offset is None else _list_parts(record, target_offset)
    get_connection(job).send(record.pe, _complete_receive, job.pe, send, receive, parts=parts)


def _complete_receive(job: Job, sender: int, send: int, receive: int) -> None:
    get_connection(job).send(sender, _complete_request, send)
    _complete_request(job, receive)


def _complete_request(job: Job, request: int) -> None:
    _get_endpoint(job).run(Command.COMPLETE, request)
