"""The serialization of Python objects for messages and collectives.

An object becomes a *frame*, which is always a valid pickle. If it has large buffers, such as array
data, they are out of band, and the frame is a call of `_load_body`:

frame = prefix | body | suffix
body  = part count | size of each part | the object's pickle | buffer | buffer | ...

Each part of the body starts at a multiple of the cache line. A frame refers to large buffers until
it is sent, and the receiver's arrays are views of the frame, so neither side copies them.
"""

import copyreg
import pickle
import struct
from collections import deque
from collections.abc import Buffer, Iterable
from functools import cache
from io import BufferedReader, RawIOBase
from pickle import PickleBuffer, loads
from types import SimpleNamespace
from typing import Any

import numpy as np

from shmem.abi.layout import CACHE_LINE, WORD, round_up
from shmem.abi.state import process
from shmem.abi.tuning import OUT_OF_BAND_BYTES
from shmem.job.lifecycle import get_current_job
from shmem.scheduling.footprint import Footprint, MemoryAccess
from shmem.scheduling.frameless import arg, fast_path
from shmem.scheduling.pending import has_pending_work, wait_for_dependencies

type Part = bytes | np.ndarray

# A view keeps the whole frame alive, so a buffer that is this many times smaller is copied.
_MAX_RETENTION_RATIO = 16
_MAX_DYNAMIC_MMAP_BYTES = 31 << 20  # glibc ignores the freeing of blocks over 32 MiB
_CALL = pickle.PROTO + b"\5" + pickle.GLOBAL + f"{__name__}\n_load_body\n".encode()
# MEMOIZE pads the prefix, which ends with the body's size, to a cache line.
_PREFIX = _CALL.ljust(CACHE_LINE - WORD - 1, pickle.MEMOIZE) + pickle.BYTEARRAY8
_SUFFIX = pickle.TUPLE1 + pickle.REDUCE + pickle.STOP
_NUMBER_CODES = frozenset("?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
# Those whose `item` is exact.
_SCALAR_TYPES = frozenset(np.dtype(code).type for code in _NUMBER_CODES.difference("gG"))


def _reduce_array(value: np.ndarray) -> Any:
    """Reduce a plain array without its dtype object, which takes most of NumPy's time."""
    dtype = value.dtype
    if not (dtype.isbuiltin == 1 and dtype.char in _NUMBER_CODES):
        return value.__reduce_ex__(5)
    if value.flags.c_contiguous:
        return np.ndarray, (value.shape, dtype.char, PickleBuffer(value))
    if value.flags.f_contiguous:
        return np.ndarray, (value.shape, dtype.char, PickleBuffer(value.T), 0, None, "F")
    # As NumPy does, give the copy its own data, and keep the order of three or more permuted axes.
    return (np.array, (value.copy(),)) if value.ndim < 3 else value.__reduce_ex__(5)


def _reduce_scalar(value: np.generic) -> Any:
    # `item` could change the payload of a NaN.
    return (type(value), (value.item(),)) if value == value else value.__reduce_ex__(5)


_REDUCERS = {np.ndarray: _reduce_array} | dict.fromkeys(_SCALAR_TYPES, _reduce_scalar)


class _Pickler(pickle.Pickler):
    """Collects its output in `parts`. Large `bytes` arrive there without a copy."""

    __slots__ = ("buffers", "parts", "registered_reducers")

    def __init__(self) -> None:
        self.registered_reducers = copyreg.dispatch_table.copy()
        self.dispatch_table = _REDUCERS | self.registered_reducers
        parts = self.parts = list[Any]()
        buffers = self.buffers = list[np.ndarray]()

        def is_in_band(buffer: PickleBuffer) -> bool:
            if (memory := buffer.raw()).nbytes < OUT_OF_BAND_BYTES:
                return True
            buffers.append(np.frombuffer(memory, np.uint8))
            return False

        super().__init__(SimpleNamespace(write=parts.append), 5, buffer_callback=is_in_band)


class _WaitingPickler(_Pickler):
    """Waits for the pending work that writes an array. Its hook slows every other object down."""

    __slots__ = ()

    @staticmethod
    def reducer_override(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            wait_for_dependencies(get_current_job(), Footprint([MemoryAccess(reads=[value])]))
        return NotImplemented


# Threads, signal handlers and `__reduce__` methods may serialize at the same time.
_idle_picklers: list[_Pickler] = []


@fast_path("pickle_plain_object", arg.value)
def serialize(value: object) -> bytes | list[Part]:
    """Return the frame of `value`, or its consecutive parts, which may share memory with `value`.

    A frame in parts is longer than an eager message. Errors are those of `pickle.dumps`.
    """
    frame: bytes | list[Part]
    try:
        pickler = _WaitingPickler() if has_pending_work() else _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    if pickler.registered_reducers != copyreg.dispatch_table:
        pickler = type(pickler)()
    pickler.dump(value)
    parts = pickler.parts
    if len(parts) == 1 and not pickler.buffers:
        frame = parts.pop()
    else:
        frame = _make_frame(parts, pickler.buffers)
        del parts[:], pickler.buffers[:]
    if type(pickler) is _Pickler:
        pickler.memo = {}  # `clear_memo` would take as long as the largest object so far needed
        _idle_picklers.append(pickler)
    return frame


def _make_frame(pickled: list[Any], buffers: list[np.ndarray]) -> list[Part]:
    parts = [part if type(part) is bytes else np.frombuffer(part, np.uint8) for part in pickled]
    if not buffers:
        return parts
    sizes = sum(map(len, parts)), *map(len, buffers)
    table = struct.pack(f"<{1 + len(sizes)}q", len(sizes), *sizes)
    table += bytes(-len(table) % CACHE_LINE)
    body_bytes = len(table) + sizes[0]
    for buffer in buffers:
        padding = bytes(-body_bytes % CACHE_LINE)
        parts += padding, buffer
        body_bytes += len(padding) + len(buffer)
    return [_PREFIX + body_bytes.to_bytes(WORD, "little") + table, *parts, _SUFFIX]


@cache
def raise_trim_threshold(bit_length: int) -> None:
    """Keep glibc from returning each call's buffers and objects to the kernel.

    Their page faults would take several times as long as the call. glibc keeps twice the size of
    the largest block that was ever freed, so this frees one, untouched.
    """
    np.empty(min(4 << bit_length, _MAX_DYNAMIC_MMAP_BYTES), np.uint8)


class _PartReader(RawIOBase):
    """Lets an unpickler copy large parts straight into its objects."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts = deque(memoryview(part) for part in parts if len(part))

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        part = self._parts.popleft() if self._parts else memoryview(b"")
        count = min(len(part), len(target))
        target[:count] = part[:count]
        if count < len(part):
            self._parts.appendleft(part[count:])
        return count


@fast_path("unpickle_plain_object", arg.frame)
def deserialize(frame: Buffer | list[Part]) -> Any:
    """Return the object in `frame`, which may have trailing bytes and may be any pickle.

    If `frame` is writable, the object takes ownership of it. From parts it takes a copy.
    """
    if type(frame) is not bytes:
        if isinstance(frame, list):
            return pickle.load(BufferedReader(_PartReader(frame)))
        view = memoryview(frame)
        if view[: len(_PREFIX)] == _PREFIX and not view.readonly:
            return _load_body(view[CACHE_LINE:])
    return loads(frame)


process.deserialize = id(deserialize)


def _load_body(body: Buffer) -> Any:
    # NumPy refers to the exporter behind a memoryview, and only an array is sure to own `body`.
    view = np.frombuffer(body, np.uint8).data
    (count,) = struct.unpack_from("<q", view)
    parts: list[Buffer] = []
    stop = WORD * (1 + count)
    for size in struct.unpack_from(f"<{count}q", view, WORD):
        start = round_up(stop, CACHE_LINE)
        stop = start + size
        is_copied = parts and size * _MAX_RETENTION_RATIO < len(view)
        parts.append(bytearray(view[start:stop]) if is_copied else view[start:stop])
    return loads(parts[0], buffers=parts[1:])
