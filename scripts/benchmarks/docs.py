"""Writes the results to docs/performance.md and docs/performance-cells.md, and draws the plot."""

import platform
from collections.abc import Sequence

from matplotlib.figure import Figure

from shmem.bench.library import MEMORY_KINDS

from . import tables
from .libraries import LIBRARIES, ROOT, describe_machine
from .measurement import ComparisonError
from .suite_types import Report
from .sweep_suites import MOVING, REDUCING

PAGE = ROOT / "docs" / "performance.md"
PLOT = PAGE.with_suffix(".png")
PLOTTED_PES = 2
BEGIN, END = "<!-- begin summary -->", "<!-- end summary -->"
CASES_PAGE = PAGE.with_name("performance-cells.md")
CASES_INTRODUCTION = """# Performance: all cells

`scripts/compare.py --write-docs` writes this page. [Performance](performance.md) has the summary,
the machine and the method. Times are in microseconds. From 32 KiB up they include a read of the
target, and below that the root rotates. The `Plain` columns have neither.
"""


def write_pages(
    reports: list[Report], other_machines: Sequence[tuple[str, list[Report]]] = ()
) -> None:
    before, begin, rest = PAGE.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ComparisonError(f"{PAGE} lacks the markers {BEGIN} and {END}")
    parts = [
        _describe_machine(reports),
        tables.format_summary(reports),
        f"![Time per call against size, for shmem and its peers]({PLOT.name})",
        "## The worst cells",
        "These have the lowest ratios of all rows, among the cells that are not near their floor.\n"
        "Times are in microseconds.",
        tables.format_worst_cases(reports),
    ]
    details = [tables.format_details(reports)]
    for machine, other_reports in other_machines:
        parts += [f"## On {machine}", tables.format_summary(other_reports)]
        details += [f"# On {machine}", tables.format_details(other_reports)]
    PAGE.write_text("".join([before, begin, "\n", "\n\n".join(parts), "\n", end, after]))
    CASES_PAGE.write_text(CASES_INTRODUCTION + "\n" + "\n\n".join(details) + "\n")
    _write_plot(reports)


def _describe_machine(reports: list[Report]) -> str:
    peer_names = {name for report in reports for case in report.cases for name in case.peer_times}
    software = [f"Python {platform.python_version()}"]
    software += [
        f"{library.title} {library.get_version()}"
        for name, library in LIBRARIES.items()
        if name in peer_names
    ]
    return f"Measured on {describe_machine()} with {', '.join(software)}."


def _write_plot(reports: list[Report]) -> None:
    names = "small", "heap-reduce", "heap-move"
    plotted = [report for report in reports if report.name in names]
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    figure.suptitle(f"Eager collectives on {PLOTTED_PES} PEs (lower is better)")
    figure.supxlabel("block size (B)")
    figure.supylabel("time (us)")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for axes, operation in zip(panels, REDUCING + MOVING, strict=True):
        cases = [case for report in plotted for case in report.cases if case.operation == operation]
        curves = {
            "fastest MPI": [min(case.peer_times.values()) for case in cases],
            **{
                f"shmem, {memory}": [case.shmem_times[memory] for case in cases]
                for memory in MEMORY_KINDS
            },
            "floor": [case.lower_bound or float("nan") for case in cases],
        }
        for label, times in curves.items():
            style = "k:" if label == "floor" else ".-"
            axes.loglog([case.size for case in cases], [t * 1e6 for t in times], style, label=label)
        axes.set_title(operation)
    figure.axes[0].legend()
    figure.savefig(PLOT, dpi=90)
