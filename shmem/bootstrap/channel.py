"""Length-prefixed bootstrap messages over a ZeroMQ STREAM socket.

ZeroMQ's message sockets buffer all parts of a multipart message before they apply any limit, so
one sender could exhaust the memory. A STREAM socket delivers bounded chunks of bytes.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import zmq

from shmem.bootstrap import protocol
from shmem.bootstrap.address import Address

_LENGTH = struct.Struct("!I")
_FLUSH_MILLISECONDS = 1000
_MAX_QUEUED_CHUNKS = 32  # per connection and direction


class ReceivedMessage(NamedTuple):
    routing_id: bytes
    message: protocol.Message | None  # None if the bytes are no valid message
    uid: int | None  # the sender's, from the kernel; None on TCP, which has no peer credentials


class Channel:
    """All connections of one socket. Both ends send `Ready` when a connection opens."""

    def __init__(self, socket: zmq.Socket, is_unix_socket: bool) -> None:
        self.socket = socket
        self._is_unix_socket = is_unix_socket
        self._buffers: dict[bytes, bytearray] = {}

    @property
    def is_connected(self) -> bool:
        return bool(self._buffers)

    def send(self, routing_id: bytes, message: protocol.Message) -> bool:
        """Queue `message`. Return False if the peer has disconnected or does not read."""
        data = protocol.encode_message(message)
        return self._send_bytes(routing_id, _LENGTH.pack(len(data)) + data)

    def receive(self) -> list[ReceivedMessage]:
        """Read one chunk from the readable socket, and return the messages that it completes."""
        routing_frame, chunk = self.socket.recv_multipart(copy=False)
        routing_id = routing_frame.bytes
        if not len(chunk):  # an empty chunk announces a connection, and later its end
            is_new = self._buffers.pop(routing_id, None) is None
            if is_new and self.send(routing_id, protocol.Ready()):
                self._buffers[routing_id] = bytearray()
            return []
        if routing_id not in self._buffers:
            return []
        self._buffers[routing_id] += chunk.buffer
        # For a Unix socket, libzmq reports SO_PEERCRED as "address:uid:gid:pid".
        uid = int(str(chunk.get("Peer-Address")).split(":")[-3]) if self._is_unix_socket else None
        return [ReceivedMessage(routing_id, each, uid) for each in self._parse_buffer(routing_id)]

    def _parse_buffer(self, routing_id: bytes) -> Iterator[protocol.Message | None]:
        buffer = self._buffers[routing_id]
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > protocol.MAX_MESSAGE_SIZE:
                del self._buffers[routing_id]
                self._send_bytes(routing_id, b"")  # closes the connection
                yield None
                return
            if len(buffer) < (end := _LENGTH.size + length):
                return
            yield protocol.decode_message(bytes(buffer[_LENGTH.size : end]))
            del buffer[:end]

    def _send_bytes(self, routing_id: bytes, data: bytes) -> bool:
        try:
            self.socket.send_multipart([routing_id, data], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True


@contextlib.contextmanager
def open_channel(address: Address) -> Iterator[Channel]:
    """Open a channel for a resolved `address`. Its thread and its port end with the block."""
    context = zmq.Context()
    try:
        socket = context.socket(zmq.STREAM)
        socket.hwm = _MAX_QUEUED_CHUNKS
        socket.linger = _FLUSH_MILLISECONDS
        socket.ipv6 = ":" in address.host
        yield Channel(socket, address.port is None)
    finally:
        context.destroy()
