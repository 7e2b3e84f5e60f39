"""The profiler: this PE's time by frame and block. None of these calls is collective."""

import csv
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from shmem.job.job import Job, job_profiler
from shmem.job.lifecycle import get_current_job
from shmem.job.profiler import TimedRegion
from shmem.scheduling import recording
from shmem.scheduling.arguments import parse_count
from shmem.scheduling.operation import LoweringContext, Operation
from shmem.scheduling.stream import Stream, submit_operations

__all__ = [
    "ProfRecord", "prof_frame", "prof_records", "profile", "reset_prof", "show_prof",
    "write_prof_csv",
]  # fmt: skip

_COLUMNS = "BlockID FrameID Cycles Count AvgTime(us) Working(us) Waiting(us) Frame"
_CSV_HEADER = "DataSize/B,Npus,Blocks,UBsize/KB,Bandwidth/GB/s,CoreMaxTime/us,SingleCoreTime/us"


class ProfRecord(NamedTuple):
    """The totals of one block of one frame. A tick is a nanosecond."""

    block: int
    frame: int
    name: str
    ticks: int
    calls: int
    waiting_ticks: int  # the part of `ticks` spent waiting

    @property
    def mean_microseconds(self) -> float:
        return self.ticks / self.calls / 1000


@contextmanager
def profile() -> Iterator[None]:
    """Profile every operation that runs inside the `with` statement, on any thread of this PE."""
    job = get_current_job()
    was_enabled = job.profiler is not None
    job.set_profiling(on=True)
    try:
        yield
    finally:
        job.set_profiling(on=was_enabled and not job.has_ended)


@dataclass(eq=False)
class _RegionMarker(Operation):
    region: TimedRegion
    name: str
    is_entry: bool
    is_profiled = False

    def describe(self) -> str:
        return f"{'enter' if self.is_entry else 'leave'} frame {self.name!r}"

    def emit(self, lowering: LoweringContext) -> None:
        function = self.region.enter_function if self.is_entry else self.region.exit_function
        lowering.builder.call(function, *self.region.arguments)

    def run(self, job: Job) -> None:
        (self.region.__enter__ if self.is_entry else self.region.__exit__)()


@contextmanager
def prof_frame(name: str, block: int = 0, stream: Stream | None = None) -> Iterator[None]:
    """Time the body of a `with` statement, or the work it submits to `stream` or a graph.

    The time is added to `block` of the frame `name`. This has no effect while the profiler is off.
    """
    job = get_current_job()
    block = parse_count("prof_frame: block", block)
    if job.profiler is None:
        yield
        return
    region = job.profiler.span(str(name), block)
    if stream is None and not recording.state.recording:
        with region:
            yield
    else:
        submit_operations(job, [_RegionMarker(region, name, is_entry=True)], stream)
        yield
        submit_operations(job, [_RegionMarker(region, name, is_entry=False)], stream)


def prof_records() -> list[ProfRecord]:
    """Return the totals of the blocks that have run, ordered by frame and then by block."""
    return [
        ProfRecord(block, frame.number, frame.name, counters.ticks, counters.count, counters.waited)
        for frame in list(job_profiler.get(get_current_job()).frames.values())
        for block, counters in sorted(frame.counters.items())
        if counters.count
    ]


def reset_prof() -> None:
    """Set all totals to zero."""
    for frame in list(job_profiler.get(get_current_job()).frames.values()):
        for counters in list(frame.counters.values()):
            counters.ticks = counters.count = counters.waited = 0


def show_prof(file: TextIO | None = None) -> None:
    """Print this PE's totals. The times are means per call."""
    format_row = "{:>7} {:>7} {:>14} {:>8} {:>12} {:>12} {:>12}  {}\n".format
    text = f"Profile of PE {get_current_job().pe}\n"
    text += format_row(*_COLUMNS.split())
    for record in prof_records():
        waiting = record.waiting_ticks / record.calls / 1000
        times = record.mean_microseconds, record.mean_microseconds - waiting, waiting
        totals = record.block, record.frame, record.ticks, record.calls
        text += format_row(*totals, *(f"{time:.3f}" for time in times), record.name)
    file = file or sys.stdout
    file.write(text)  # one write, so that the tables of different PEs do not interleave
    file.flush()


def write_prof_csv(
    path: str | os.PathLike[str],
    data_sizes: Mapping[str, int],
    tile_size: int | None = None,
    append: bool = False,
) -> None:
    """Write one row for each frame in `data_sizes`, which maps its name to the bytes per block."""
    job = get_current_job()
    tile = job.tuning.tile if tile_size is None else parse_count("tile_size", tile_size)
    records = prof_records()
    rows = []
    for name, data_size in data_sizes.items():
        times = [record.mean_microseconds for record in records if record.name == name]
        if not times:
            names = sorted({record.name for record in records})
            raise ValueError(f"write_prof_csv: no frame named {name!r} has run, only {names}")
        nbytes = parse_count(f"data_sizes[{name!r}]", data_size) * len(times)
        bandwidth = nbytes / 2**30 / (max(times) / 1e6)
        cells = (f"{value:.4f}" for value in (bandwidth, max(times), *times))
        rows.append([data_size, job.n_pes, len(times), f"{tile / 1024:.10g}", *cells])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a" if append else "w", newline="") as file:
        header = [] if file.tell() else [_CSV_HEADER.split(",")]
        csv.writer(file, lineterminator="\n").writerows([*header, *rows])
