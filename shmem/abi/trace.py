"""The PEs' timelines, in a memory file that the launcher owns, so they survive a PE's crash.

    file   = a region for each possible PE | the frames' names, a line of JSON each
    region = number of events | that many TraceEvent records

The file is sparse. A frame is identified by the offset of its name.
"""

import ctypes
import json
import mmap
import os
from pathlib import Path
from typing import NamedTuple

from shmem.abi.layout import make_int64_fields
from shmem.system.linux import create_memfd
from shmem.system.settings import MAX_PES

WAITING = -1  # replaces the frame of a wait


class TraceEvent(ctypes.Structure):
    """Times are monotonic nanoseconds, which all PEs of a host share."""

    _fields_ = make_int64_fields("frame", "thread", "start", "end")


EVENT_BYTES = ctypes.sizeof(TraceEvent)
_REGION_BYTES = 32 << 20
MAX_EVENTS = _REGION_BYTES // EVENT_BYTES - 1  # the count occupies the first record
_NAMES_OFFSET = MAX_PES * _REGION_BYTES


class TraceWriter:
    def __init__(self, path: Path, pe: int) -> None:
        self._path = path
        with path.open("r+b") as file:
            self._region = mmap.mmap(file.fileno(), _REGION_BYTES, offset=pe * _REGION_BYTES)
        self.address = ctypes.addressof(ctypes.c_int64.from_buffer(self._region))

    def add_frame(self, name: str) -> int:
        line = json.dumps(name).encode() + b"\n"
        with self._path.open("ab", buffering=0) as file:
            file.write(line)
            return file.tell() - len(line)


class Timeline(NamedTuple):
    pe: int
    events: list[TraceEvent]
    dropped: int


class TraceFile:
    """The launcher's side, which creates and reads the file."""

    def __init__(self) -> None:
        self._fd = create_memfd("shmemrun-trace", _NAMES_OFFSET)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def read_frame_names(self) -> dict[int, str]:
        names, offset = {WAITING: "waiting"}, _NAMES_OFFSET
        text = os.pread(self._fd, os.fstat(self._fd).st_size - _NAMES_OFFSET, _NAMES_OFFSET)
        for line in text.splitlines(keepends=True):
            names[offset] = json.loads(line)
            offset += len(line)
        return names

    def timeline(self, pe: int) -> Timeline:
        start = pe * _REGION_BYTES
        count = ctypes.c_int64.from_buffer_copy(os.pread(self._fd, EVENT_BYTES, start)).value
        events = (TraceEvent * min(count, MAX_EVENTS))()
        os.preadv(self._fd, [memoryview(events).cast("B")] if count else [], start + EVENT_BYTES)
        # An event that a killed PE left half written has no end.
        return Timeline(pe, [event for event in events if event.end], count - len(events))
