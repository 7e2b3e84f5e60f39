"""Ordered, non-blocking messages between PEs over MPI, whose own waits would spin.

A message is a pickled value and a list of parts. A part is data for an address in the receiver,
given as an offset from the start of its segment. A long part is sent in fragments, without a copy.
"""

import ctypes
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shmem.abi.mpi import Tag

Part = tuple[int, bytes | memoryview]

_HEADER_TAG, _PART_TAG = int(Tag.HEADER), int(Tag.PART)
_INLINE_BYTES = 4096
_FRAGMENT_BYTES = 4 << 20  # counts are C ints before MPI 4
# Per receiver. The cost of each MPI call grows with the number of incomplete requests.
_MAX_ACTIVE_SENDS = 64
_BACKOFF_RATIO, _MIN_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 1 / 8, 20e-6, 4e-3


def sleep_with_backoff(elapsed: float) -> None:
    """Sleep between polls for a fraction of `elapsed`, the seconds since the last progress."""
    time.sleep(min(max(elapsed * _BACKOFF_RATIO, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS))


@dataclass
class _PendingReceive:
    header: bytearray | None  # None once it is decoded
    requests: list[Any]
    value: Any = None


@dataclass
class _SendQueue:
    queued: deque[tuple[bytes | memoryview, int]] = field(default_factory=deque)  # data and tag
    active: deque[Any] = field(default_factory=deque)  # MPI requests


def _split_fragments(data: bytes | memoryview) -> list[memoryview]:
    view = memoryview(data)
    return [view[start : start + _FRAGMENT_BYTES] for start in range(0, len(view), _FRAGMENT_BYTES)]


class ActiveMessageChannel:
    """Not thread-safe."""

    def __init__(self, mpi: Any, communicator: Any, segment_address: int) -> None:
        self._mpi = mpi
        self._communicator = communicator
        self._segment_address = segment_address
        self._status = mpi.Status()
        self._sends: defaultdict[int, _SendQueue] = defaultdict(_SendQueue)
        self._receives: defaultdict[int, deque[_PendingReceive]] = defaultdict(deque)

    @property
    def is_busy(self) -> bool:
        return bool(self._sends or self._receives)

    def send(self, pe: int, value: object, parts: Sequence[Part]) -> None:
        """Queue a message for `pe`. `parts` must not change until `pe` has received them."""
        descriptors = [
            (offset, bytes(data) if len(data) <= _INLINE_BYTES else len(data))
            for offset, data in parts
        ]
        queued = [(pickle.dumps((value, descriptors)), _HEADER_TAG)] + [
            (fragment, _PART_TAG)
            for _, data in parts
            if len(data) > _INLINE_BYTES
            for fragment in _split_fragments(data)
        ]
        self._sends[pe].queued.extend(queued)
        self._progress_sends(pe)

    def _progress_sends(self, pe: int) -> None:
        queued, active = self._sends[pe].queued, self._sends[pe].active
        while True:
            while queued and len(active) < _MAX_ACTIVE_SENDS:
                data, tag = queued.popleft()
                active.append(self._communicator.Isend(data, pe, tag))
            if not active:
                del self._sends[pe]
                return
            if not active[0].Test():
                return
            active.popleft()

    def receive(self) -> Iterator[tuple[int, Any]]:
        """Yield the sender and value of each message whose parts have all been stored."""
        status = self._status
        while message := self._communicator.Improbe(self._mpi.ANY_SOURCE, _HEADER_TAG, status):
            header = bytearray(status.Get_count())
            self._receives[status.source].append(_PendingReceive(header, [message.Irecv(header)]))
        for pe, queue in list(self._receives.items()):
            while queue and self._is_complete(pe, queue[0]):
                yield pe, queue.popleft().value
            if not queue:
                del self._receives[pe]
        for pe in list(self._sends):
            self._progress_sends(pe)

    def _is_complete(self, pe: int, receive: _PendingReceive) -> bool:
        while self._mpi.Request.Testall(receive.requests):
            if receive.header is None:
                return True
            receive.value, descriptors = pickle.loads(receive.header)
            receive.header, receive.requests = None, []
            for offset, data in descriptors:
                address = self._segment_address + offset
                if isinstance(data, bytes):
                    ctypes.memmove(address, data, len(data))
                else:
                    for fragment in _split_fragments(ctypes.memoryview_at(address, data)):
                        receive.requests.append(self._communicator.Irecv(fragment, pe, _PART_TAG))
        return False
