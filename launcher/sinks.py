"""Destinations of the PEs' output for run() and the pytest plugin."""

import codecs
import sys
from collections import defaultdict
from collections.abc import Callable

from shmem.launcher.output import STREAMS, LineMerger


class CaptureSink:
    """Stores the output in memory."""

    def __init__(self) -> None:
        self.streams: dict[tuple[int, str], bytearray] = defaultdict(bytearray)

    def add(self, pe: int, stream: str, data: bytes) -> None:
        self.streams[pe, stream] += data

    def flush(self, everything: bool = False) -> None:
        pass

    def get_text(self, pe: int, stream: str) -> str:
        return self.streams[pe, stream].decode(errors="backslashreplace")


class PrintSink:
    """Prints the output through `sys.stdout` and `sys.stderr`, which a notebook has replaced."""

    def __init__(self, tag: bool = False) -> None:
        self._mergers = {stream: LineMerger(_make_printer(stream), tag) for stream in STREAMS}

    def add(self, pe: int, stream: str, data: bytes) -> None:
        self._mergers[stream].add(pe, stream, data)

    def flush(self, everything: bool = False) -> None:
        for merger in self._mergers.values():
            merger.flush(everything)


def _make_printer(stream: str) -> Callable[[bytes], None]:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    return lambda data: print(decoder.decode(data), end="", file=getattr(sys, stream), flush=True)


type Sink = CaptureSink | PrintSink
