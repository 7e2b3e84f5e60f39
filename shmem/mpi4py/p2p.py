"""The point-to-point methods of a communicator for buffers, and `MPI.Message`.

Each frequent call first passes its arguments to the compiled fast path as they are.
"""

from functools import partial
from typing import Any, ClassVar, Self

from shmem import dispatch
from shmem.abi.p2p import HELD, HOLDS, OBJECT, PEEKS, POLLS, RECEIVES, SENDS, SYNCHRONOUS
from shmem.mpi4py import pickling
from shmem.mpi4py.buffers import get_array
from shmem.mpi4py.comm_base import CommBase, comm_fast_path
from shmem.mpi4py.constants import ANY_SOURCE, ANY_TAG, BUFFER_AUTOMATIC, PROC_NULL
from shmem.mpi4py.errors import ERR_REQUEST, MPIException, add_unsupported
from shmem.mpi4py.handles import Handle
from shmem.mpi4py.memory import export_bytes
from shmem.mpi4py.p2p_channel import Exchange, MpiChannel, ObjectReceive, Spec
from shmem.mpi4py.request import Prequest, Request, make_persistent_request, make_request
from shmem.mpi4py.request_operations import COMPLETED, Operation
from shmem.mpi4py.status import Status, check_status
from shmem.scheduling.frameless import arg

__all__ = [
    "MESSAGE_NO_PROC", "MESSAGE_NULL", "Attach_buffer", "Detach_buffer", "Flush_buffer",
    "Iflush_buffer", "Message",
]  # fmt: skip

SYNCHRONOUS_SEND = SENDS | SYNCHRONOUS
_SEND_RECV = SENDS | RECEIVES
_PROBE, _IPROBE = RECEIVES | PEEKS, RECEIVES | PEEKS | POLLS


class _AttachedBuffer:
    """A buffered send copies its message to private memory, so the attached buffer is only kept."""

    def __init__(self) -> None:
        self._buffer: Any = None

    def attach(self, buf: Any) -> None:
        if buf is not None and buf is not BUFFER_AUTOMATIC:
            export_bytes(buf, writable=True)
        self._buffer = BUFFER_AUTOMATIC if buf is None else buf

    def detach(self) -> Any:
        buffer, self._buffer = self._buffer, None
        return buffer


_process_buffer = _AttachedBuffer()


def Attach_buffer(buf: Any) -> None:
    _process_buffer.attach(buf)


def Detach_buffer() -> Any:
    return _process_buffer.detach()


def Flush_buffer() -> None:
    """Return at once: no message is in the attached buffer."""


def Iflush_buffer() -> Request:
    return make_request(COMPLETED)


class _NullReceive(Operation):
    def describe(self, status: Status) -> None:
        status.source = PROC_NULL


class Message(Handle, error_class=ERR_REQUEST):
    """The state is a channel and the address of a held message, or else a `_NullReceive`."""

    _request_type: ClassVar[type[Request]] = Request

    @staticmethod
    def _get_pickle() -> pickling.Pickle:
        return pickling.pickle

    @classmethod
    def _hold(cls, comm: Any, mode: int, call: str, *arguments: Any) -> Any:
        source, tag, status = arguments
        CommBase._check_type("comm", comm)
        result = comm._probe(RECEIVES | HOLDS | mode, call, source, tag, status)
        if result is False:
            return None
        return cls._from_state(
            MESSAGE_NO_PROC._state if result is True else [comm._channel, result]
        )

    @classmethod
    def Probe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self:
        return cls._hold(comm, 0, "Mprobe", source, tag, status)

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self | None:
        return cls._hold(comm, POLLS, "Improbe", source, tag, status)

    probe, iprobe = Probe, Iprobe

    def _receive(self, mode: int, call: str, buf: Any) -> Any:
        """Start the receive, and return the state of its request."""
        state = self._get_state()
        if not isinstance(state, _NullReceive):
            channel, mode = state[0], mode | RECEIVES | HELD
            address, state[1] = state[1], 0  # an alias must not receive it again
            if not address:
                raise MPIException(ERR_REQUEST, f"{call}: the message has already been received")
            held, arguments = state, (channel.address, mode, call, (), buf, ANY_SOURCE, address)
            if not (state := dispatch.post_message(*arguments)):
                try:
                    buffer, *_ = channel.parse(mode, call, (buf, ANY_SOURCE, 0))
                except Exception:
                    held[1] = address
                    raise
                state = channel.start(mode, call, (buffer, ANY_SOURCE, address))
        self._release()
        return state

    def _receive_object(self, call: str) -> Request:
        pickle = self._get_pickle()
        state = self._receive(OBJECT, call, None)
        is_plain = pickle is pickling.pickle or isinstance(state, _NullReceive)
        return self._request_type._from_state(state if is_plain else ObjectReceive(state, pickle))

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        check_status(status)
        make_request(self._receive(0, "Mrecv", buf)).Wait(status)

    def Irecv(self, buf: Any) -> Request:
        return self._request_type._from_state(self._receive(0, "Imrecv", buf))

    def recv(self, status: Status | None = None) -> Any:
        check_status(status)
        return self._receive_object("mrecv").wait(status)

    def irecv(self) -> Request:
        return self._receive_object("imrecv")

    def free(self) -> None:
        if self._is_predefined():
            self._release()


MESSAGE_NULL = Message._define("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._define("MESSAGE_NO_PROC", _NullReceive())


def _transfer_fast(mode: int, call: str, *operands: object) -> Any:
    return comm_fast_path("transfer_message", CommBase._comm_info, mode, call, *operands)


def _post_fast(mode: int, call: str, rank: object) -> Any:
    operands = CommBase._comm_info, mode, call, (), arg.buf, rank, arg.tag
    return comm_fast_path("post_message", *operands, handle_type=Request)


def _copy_array(spec: Any) -> Any:
    """Return a copy of the message of `spec` for a fast path, or None."""
    array = get_array(spec)
    return array.copy() if array is not None and array.flags.c_contiguous else None


class PointToPoint(CommBase):
    _channel: MpiChannel

    def _create_comm_info(self) -> int:
        extensions = self._state.extensions
        channel = extensions.get(MpiChannel) or extensions.setdefault(MpiChannel, MpiChannel(self))
        return int(channel.address)

    def _create_channel(self) -> Any:
        return self._comm_info and self._state.extensions[MpiChannel]  # the fast path needs both

    @_transfer_fast(SENDS, "Send", None, arg.buf, arg.dest, arg.tag)
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._channel.complete(SENDS, "Send", None, (buf, dest, tag), None)

    @_transfer_fast(SYNCHRONOUS_SEND, "Ssend", None, arg.buf, arg.dest, arg.tag)
    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._channel.complete(SYNCHRONOUS_SEND, "Ssend", None, (buf, dest, tag), None)

    @_transfer_fast(SENDS, "Rsend", None, arg.buf, arg.dest, arg.tag)
    def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._channel.complete(SENDS, "Rsend", None, (buf, dest, tag), None)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._post_copy("Bsend", buf, dest, tag)

    def _post_copy(self, call: str, buf: Any, dest: int, tag: int) -> None:
        """Only the slow path would detect a freed symmetric array before it is copied."""
        copy = None if self._channel.endpoint.job.heap.free_count else _copy_array(buf)
        if copy is None or not dispatch.post_message(
            self._comm_info, SENDS, call, (), copy, dest, tag
        ):
            self._channel.start(SENDS, call, (buf, dest, tag), is_buffered=True)

    @_transfer_fast(RECEIVES, "Recv", arg.status, arg.buf, arg.source, arg.tag)
    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        self._channel.complete(RECEIVES, "Recv", status, None, (buf, source, tag))

    @_transfer_fast(
        _SEND_RECV, "Sendrecv", arg.status,
        arg.sendbuf, arg.dest, arg.sendtag, arg.recvbuf, arg.source, arg.recvtag,
    )  # fmt: skip
    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        sent, received = (sendbuf, dest, sendtag), (recvbuf, source, recvtag)
        self._channel.complete(_SEND_RECV, "Sendrecv", status, sent, received)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        call, received = "Sendrecv_replace", (buf, source, recvtag)
        copy = _copy_array(buf)  # the fast path packs the items of a derived datatype itself
        sent = buf if copy is None else copy, dest, sendtag
        if dispatch.transfer_message(self._comm_info, _SEND_RECV, call, status, *sent, *received):
            return
        self._channel.complete(_SEND_RECV, call, status, (buf, dest, sendtag), received)

    @_post_fast(SENDS, "Isend", arg.dest)
    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return make_request(self._channel.start(SENDS, "Isend", (buf, dest, tag)))

    @_post_fast(SYNCHRONOUS_SEND, "Issend", arg.dest)
    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return make_request(self._channel.start(SYNCHRONOUS_SEND, "Issend", (buf, dest, tag)))

    @_post_fast(SENDS, "Irsend", arg.dest)
    def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return make_request(self._channel.start(SENDS, "Irsend", (buf, dest, tag)))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        self._post_copy("Ibsend", buf, dest, tag)
        return make_request(COMPLETED)

    @_post_fast(RECEIVES, "Irecv", arg.source)
    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return make_request(self._channel.start(RECEIVES, "Irecv", (buf, source, tag)))

    def _start_exchange(self, call: str, sent: Spec, received: Spec, copies: bool) -> Request:
        """Neither side starts unless both are valid."""
        channel = self._channel
        parsed = channel.parse(RECEIVES, call, received)
        send = None if copies else dispatch.post_message(channel.address, SENDS, call, (), *sent)
        send = send or channel.start(SENDS, call, sent, is_buffered=copies)
        receive = dispatch.post_message(channel.address, RECEIVES, call, (), *received)
        return make_request(Exchange(send, receive or channel.start(RECEIVES, call, parsed)))

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        sent, received = (sendbuf, dest, sendtag), (recvbuf, source, recvtag)
        return self._start_exchange("Isendrecv", sent, received, copies=False)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        sent, received = (buf, dest, sendtag), (buf, source, recvtag)
        return self._start_exchange("Isendrecv_replace", sent, received, copies=True)

    def _prepare(self, mode: int, call: str, spec: Spec, is_buffered: bool = False) -> Prequest:
        channel = self._channel
        buffer, *envelope = parsed = channel.parse(mode, call, spec)
        start = partial(channel.start, mode, call, parsed, is_buffered)
        if is_buffered:
            return make_persistent_request(start)
        data = buffer and (tuple(spec[0]) if buffer.array is None else buffer.array)
        arguments = channel.address, mode, call, (), data, *envelope
        return make_persistent_request(start, None, partial(dispatch.post_message, *arguments))

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._prepare(SENDS, "Send_init", (buf, dest, tag))

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._prepare(SYNCHRONOUS_SEND, "Ssend_init", (buf, dest, tag))

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._prepare(SENDS, "Rsend_init", (buf, dest, tag))

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._prepare(SENDS, "Bsend_init", (buf, dest, tag), is_buffered=True)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return self._prepare(RECEIVES, "Recv_init", (buf, source, tag))

    def _probe(self, mode: int, call: str, source: int, tag: int, status: Status | None) -> Any:
        """Run a receive that has no buffer."""
        result = dispatch.transfer_message(self._comm_info, mode, call, status, None, source, tag)
        if result is None:
            return self._channel.complete(mode, call, status, None, (None, source, tag))
        return result

    @_transfer_fast(_PROBE, "Probe", arg.status, None, arg.source, arg.tag)
    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(_PROBE, "Probe", source, tag, status)

    @_transfer_fast(_IPROBE, "Iprobe", arg.status, None, arg.source, arg.tag)
    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(_IPROBE, "Iprobe", source, tag, status)

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    def _get_attached_buffer(self) -> _AttachedBuffer:
        return self._get_state().extensions.setdefault(_AttachedBuffer, _AttachedBuffer())

    def Attach_buffer(self, buf: Any) -> None:
        self._get_attached_buffer().attach(buf)

    def Detach_buffer(self) -> Any:
        return self._get_attached_buffer().detach()

    Flush_buffer, Iflush_buffer = staticmethod(Flush_buffer), staticmethod(Iflush_buffer)


add_unsupported(PointToPoint, "partitioned messages", "Psend_init Precv_init")
