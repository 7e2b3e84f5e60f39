"""Benchmark results as a table, JSON, CSV or a plot."""

import csv
import json
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
lazy from matplotlib.figure import Figure


@dataclass(frozen=True)
class Result:
    """One timing. The field names are the JSON keys and the CSV columns."""

    operation: str
    n_pes: int
    memory: str
    size: int
    count: int
    type: str
    redop: str | None
    root: int | None
    time_us: float
    algbw: float
    busbw: float
    wrong: int | None


_CALL_COLUMNS = "{:>12} {:>12} {:>10} {:>6} {:>5}"
_TIMING_COLUMNS = " {:>11} {:>7} {:>7} {:>7}"


def format_header(memories: list[str]) -> str:
    def join_row(call: list[str], timing: list[str]) -> str:
        return _CALL_COLUMNS.format(*call) + _TIMING_COLUMNS.format(*timing) * len(memories)

    width = len(_TIMING_COLUMNS.format(*[""] * 4))
    lines = [
        _CALL_COLUMNS.format(*[""] * 5) + "".join(f"{memory:^{width}}" for memory in memories),
        join_row(["size", "count", "type", "redop", "root"], ["time", "algbw", "busbw", "#wrong"]),
        join_row(["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""]),
    ]
    return "\n".join("#" + text[1:].rstrip() for text in lines)


def format_row(results: list[Result]) -> str:
    """Format the results of one call on each kind of memory."""
    call = results[0]
    root = -1 if call.root is None else call.root
    row = _CALL_COLUMNS.format(call.size, call.count, call.type, call.redop or "none", root)
    for result in results:
        values = (f"{value:.2f}" for value in (result.time_us, result.algbw, result.busbw))
        row += _TIMING_COLUMNS.format(*values, "N/A" if result.wrong is None else result.wrong)
    return row


@contextmanager
def show_table(header: str, n_rows: int, n_pes: int) -> Iterator[Callable[[str], object]]:
    """Yield a function that takes each row of the table."""
    if not _is_terminal_output(n_pes):
        print(header, flush=True)
        yield partial(print, flush=True)
        return

    # The table is printed after the bar, because a launcher does not order stdout and stderr.
    lines = [header]
    # Redrawn between timings only: a refresh thread would take the GIL during them.
    progress = Progress(console=Console(stderr=True, force_terminal=True), auto_refresh=False)
    task = progress.add_task("Timing", total=n_rows)

    def add_row(row: str) -> None:
        lines.append(row)
        progress.update(task, advance=1, refresh=True)

    try:
        with progress:
            yield add_row
    finally:
        print("\n".join(lines), flush=True)


def _is_terminal_output(n_pes: int) -> bool:
    """Return whether stderr is a terminal, directly or through a launcher's pipe."""
    if n_pes > 1 and stat.S_ISFIFO(os.fstat(2).st_mode):
        launcher_stderr = os.path.realpath(f"/proc/{os.getppid()}/fd/2")
        return launcher_stderr.startswith(("/dev/pts/", "/dev/tty"))
    return sys.stderr.isatty()


def write_files(
    results: list[Result], json_path: Path | None, csv_path: Path | None, plot_path: Path | None
) -> None:
    records = list(map(asdict, results))
    if json_path:
        json_path.write_text(json.dumps(records, indent=1) + "\n")
    if csv_path:
        with csv_path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    if plot_path:
        _write_plot(results, plot_path)


def _write_plot(results: list[Result], path: Path) -> None:
    curves = defaultdict(list)
    for result in results:
        root = "" if result.root is None else f"root {result.root}"
        label = " ".join(filter(None, [result.memory, result.type, result.redop, root]))
        curves[label].append(result)
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{results[0].operation} on {results[0].n_pes} PEs")
    time_axes, bandwidth_axes = figure.subplots(1, 2)
    for label, curve in curves.items():
        sizes = [max(1, result.size) for result in curve]
        time_axes.loglog(sizes, [result.time_us for result in curve], "o-", label=label)
        bandwidth_axes.semilogx(sizes, [result.algbw for result in curve], "o-")
    time_axes.set(xlabel="size (B)", ylabel="time (us)")
    bandwidth_axes.set(xlabel="size (B)", ylabel="algbw (GB/s)")
    time_axes.legend()
    figure.savefig(path)
