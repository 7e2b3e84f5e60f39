"""The point-to-point methods of a communicator for pickled objects."""

import warnings
from numbers import Integral
from typing import Any

from shmem import dispatch
from shmem.abi.p2p import OBJECT, RECEIVES, SENDS, SYNCHRONOUS
from shmem.mpi4py import pickling
from shmem.mpi4py.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from shmem.mpi4py.memory import export_bytes
from shmem.mpi4py.p2p import Message, PointToPoint
from shmem.mpi4py.p2p_channel import ObjectReceive
from shmem.mpi4py.request import Request
from shmem.mpi4py.request_operations import COMPLETED, load_object
from shmem.mpi4py.status import Status, check_status

_SEND, _RECV = SENDS | OBJECT, RECEIVES | OBJECT
_SYNCHRONOUS_SEND, _SEND_RECV = _SEND | SYNCHRONOUS, _SEND | _RECV
_new = object.__new__


class ObjectMessages(PointToPoint):
    _pickle = pickling.pickle
    _message_type = Message
    _request_type = Request

    def _dump(self, obj: Any, dest: int) -> Any:
        return b"" if dest == PROC_NULL else self._pickle._dump_frame(obj)

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        dump, info = self._pickle._dump_frame, self._comm_info
        frame = b"" if dest == PROC_NULL else dump(obj)
        if dispatch.transfer_message(info, _SEND, "send", None, frame, dest, tag) is None:
            self._channel.complete(_SEND, "send", None, (frame, dest, tag), None)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        mode, sent = _SYNCHRONOUS_SEND, (self._dump(obj, dest), dest, tag)
        if dispatch.transfer_message(self._comm_info, mode, "ssend", None, *sent) is None:
            self._channel.complete(mode, "ssend", None, sent, None)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._post_object(_SEND, "bsend", obj, dest, tag)

    def _post_object(self, mode: int, call: str, obj: Any, dest: int, tag: int) -> Request:
        """Send a copy, since the program may change `obj` at once."""
        if type(frame := self._dump(obj, dest)) is list:
            frame = b"".join(frame)
        request = _new(self._request_type)
        state = dispatch.post_message(self._comm_info, mode, call, (), frame, dest, tag)
        request._state = state or self._channel.start(mode, call, (frame, dest, tag))
        return request

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._post_object(_SEND, "isend", obj, dest, tag)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._post_object(_SYNCHRONOUS_SEND, "issend", obj, dest, tag)

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        request = self._post_object(_SEND, "ibsend", obj, dest, tag)
        request._state = COMPLETED
        return request

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:
            return self._receive_into("recv", buf, source, tag, status)
        info, mode = self._comm_info, self._pickle._receive_mode
        frame = dispatch.transfer_message(info, mode, "recv", status, None, source, tag)
        if type(frame) is tuple:
            return frame[0]
        if frame is None:
            frame = self._channel.complete(_RECV, "recv", status, None, (None, source, tag))
        return load_object(self._pickle, frame)

    def _receive_into(self, call: str, buf: Any, source: int, tag: int, status: Any) -> Any:
        warnings.warn("the 'buf' argument is deprecated", UserWarning, stacklevel=3)
        check_status(status)
        return self._post_receive(call, buf, source, tag).wait(status)

    def _post_receive(self, call: str, buf: Any, source: int, tag: int) -> Request:
        is_size = buf is None or isinstance(buf, Integral) or source == PROC_NULL
        buffer = None if is_size else export_bytes(buf, writable=True)
        request, is_plain = (
            _new(self._request_type),
            buffer is None and self._pickle is pickling.pickle,
        )
        state = dispatch.post_message(self._comm_info, _RECV, call, (), None, source, tag)
        state = state or self._channel.start(_RECV, call, (None, source, tag))
        request._state = state if is_plain else ObjectReceive(state, self._pickle, buffer)
        return request

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._post_receive("irecv", buf, source, tag)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        call = "sendrecv"
        if recvbuf is not None:
            self._channel.parse_envelope(RECEIVES, call, source, recvtag)
            request = self._post_object(_SEND, call, sendobj, dest, sendtag)
            result = self._receive_into(call, recvbuf, source, recvtag, status)
            request.wait()
            return result
        info, sent = self._comm_info, self._dump(sendobj, dest)
        frame = dispatch.transfer_message(
            info,
            _SEND | self._pickle._receive_mode,
            call,
            status,
            sent,
            dest,
            sendtag,
            None,
            source,
            recvtag,
        )
        if frame is None:
            specs = (sent, dest, sendtag), (None, source, recvtag)
            frame = self._channel.complete(_SEND_RECV, call, status, *specs)
        return load_object(self._pickle, frame)

    probe = PointToPoint.Probe
    iprobe = PointToPoint.Iprobe

    def mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return self._message_type.Probe(self, source, tag, status)

    def improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        return self._message_type.Iprobe(self, source, tag, status)
