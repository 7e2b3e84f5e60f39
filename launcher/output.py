"""Reading the PEs' output, and merging it without mixing their lines."""

import fcntl
import os
import select
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

STDOUT, STDERR = STREAMS = ("stdout", "stderr")

# A partial line, such as a prompt or a progress bar, is written after this delay.
_PARTIAL_LINE_SECONDS = 0.2
# Other PEs' lines then wait for that line to end, up to these limits.
_MAX_DELAY_SECONDS = 2.0
_MAX_PENDING_BYTES = 64 << 20


class Pipes:
    """The read ends of every PE's stdout and stderr."""

    def __init__(self) -> None:
        self._poller = select.epoll()
        self._sources: dict[int, tuple[int, str]] = {}

    def fileno(self) -> int:
        return self._poller.fileno()

    def open(self, pe: int) -> Iterator[int]:
        """Create the stdout and stderr pipes of `pe`, and yield their write ends."""
        for stream in STREAMS:
            read_end, write_end = os.pipe()
            self._sources[read_end] = pe, stream
            self._poller.register(read_end, select.EPOLLIN)
            yield write_end

    def read(self, seconds: float = 0) -> Iterator[tuple[int, str, bytes]]:
        """Yield (PE, stream, data) for each readable pipe, waiting up to `seconds` for any."""
        for fd, _ in self._poller.poll(seconds):
            if data := os.read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)):
                yield *self._sources[fd], data
            else:
                self._poller.unregister(fd)
                del self._sources[fd]
                os.close(fd)

    def close(self) -> None:
        self._poller.close()
        while self._sources:
            os.close(self._sources.popitem()[0])


@dataclass
class _PendingOutput:
    """The unwritten output of one stream of one PE."""

    start_time: float
    data: bytearray = field(default_factory=bytearray)
    complete_bytes: int = 0  # the length of the prefix of `data` that is complete lines


class LineMerger:
    """Merges the PEs' output into one destination, without mixing PEs within a line."""

    def __init__(self, write: Callable[[bytes], object], tag: bool = False) -> None:
        self._write = write
        self.tag = tag
        self._pending: dict[tuple[int, str], _PendingOutput] = {}
        self._partial_line_pe: int | None = None  # the PE whose line is partially written

    def add(self, pe: int, stream: str, data: bytes) -> None:
        now = time.monotonic()
        pending = self._pending.setdefault((pe, stream), _PendingOutput(now))
        if end := data.rfind(b"\n") + 1:
            if not pending.complete_bytes:
                pending.start_time = now
            pending.complete_bytes = len(pending.data) + end
        pending.data += data

    def flush(self, everything: bool = False) -> None:
        """Write the output whose delay has expired. Call after `add` and periodically."""
        now = time.monotonic()
        for source in sorted(self._pending, key=lambda source: source[0] != self._partial_line_pe):
            pe, pending = source[0], self._pending[source]
            age_seconds = now - pending.start_time
            if everything or len(pending.data) > _MAX_PENDING_BYTES:
                byte_count = len(pending.data)
            elif self._partial_line_pe not in (None, pe):
                byte_count = pending.complete_bytes if age_seconds > _MAX_DELAY_SECONDS else 0
            elif pending.complete_bytes:
                byte_count = pending.complete_bytes
            else:
                byte_count = len(pending.data) if age_seconds > _PARTIAL_LINE_SECONDS else 0
            if byte_count:
                self._write_output(pe, bytes(pending.data[:byte_count]))
                del pending.data[:byte_count]
                pending.start_time, pending.complete_bytes = now, 0
                if not pending.data:
                    del self._pending[source]

    def end_line(self) -> None:
        if self._partial_line_pe is not None:
            self._partial_line_pe = None
            self._write(b"\n")

    def _write_output(self, pe: int, data: bytes) -> None:
        if self._partial_line_pe != pe:
            self.end_line()
        if self.tag:
            tag = b"[%d] " % pe
            start = tag if self._partial_line_pe is None else b""
            data = start + data[:-1].replace(b"\n", b"\n" + tag) + data[-1:]
        self._partial_line_pe = None if data.endswith(b"\n") else pe
        self._write(data)
