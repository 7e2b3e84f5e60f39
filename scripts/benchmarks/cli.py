"""The command line of `scripts/compare.py`."""

import argparse
import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shmem.bench.options import parse_byte_size
from shmem.kernels.demos.arguments import make_int_parser

from . import runner, tables
from .jobs import find_busy_processes
from .libraries import LIBRARIES, PEERS, TRANSPORT_MPI
from .measurement import SHMEM, TWO_HOSTS, ComparisonError, Measurement, Results
from .suite_types import Report, Selection, make_full_report
from .suites import CORE_SUITES, SUITES
lazy from .docs import write_pages


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/compare.py",
        description="Time shmem beside its peers, and judge each speed target.",
        epilog="rows:\n" + "\n".join(f"  {name:20}{suite.title}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    help_text = "default: all; `cores` selects the rows with one PE per core"
    add("--rows", nargs="+", choices=[*SUITES, "cores"], metavar="ROW", help=help_text)
    add("--ops", nargs="+", metavar="OP", help="only these, each in full or by one of its parts")
    add("--sizes", nargs="+", type=parse_byte_size, help="block sizes, in place of each row's")
    add("--pes", nargs="+", type=make_int_parser(1), help="PE counts, in place of each row's")
    add("--peers", nargs="+", choices=PEERS, help="only these")
    add("--rounds", type=make_int_parser(1), default=3, help="jobs per library (default: 3)")
    add("--ms", type=make_int_parser(1), default=25, help="time per cell and round (default: 25)")
    add("--minutes", type=float, default=math.inf, help="skip later rounds that would take longer")
    add("--results", type=Path, default=runner.RESULTS_FILE, help="the file of saved figures")
    add("--merge", nargs="+", type=Path, default=[], help="also show other machines' --results")
    add(
        "--reuse",
        choices=["peers", "all"],
        help="take these figures from earlier runs, and time only the rest",
    )
    add("--allow-busy", action="store_true", help="time even if other processes are busy")
    add("--install", nargs="+", choices=PEERS, metavar="PEER", help="only install these peers")
    add("--write-docs", action="store_true", help="regenerate the performance pages and plot")
    args = parser.parse_args(argv)
    operations = [operation for suite in SUITES.values() for operation in suite.operations]
    for name in args.ops or []:
        if not Selection([name]).select_operations(operations):
            parser.error(f"no row has the operation {name!r}")
    if args.write_docs and (args.rows or args.ops or args.sizes or args.pes or args.peers):
        parser.error("--write-docs needs every row: time them apart, then add --reuse all")
    if "cores" in (args.rows or []):
        args.rows = [name for name in args.rows if name != "cores"] + list(CORE_SUITES)
    return args


def _get_results(measurements: list[Measurement], args: argparse.Namespace) -> Results:
    saved = runner.load_results(args.results)[1] if args.results.exists() else {}
    for m in measurements:
        if not (args.reuse == "all" or (args.reuse == "peers" and m.library != SHMEM)):
            saved.pop(m, None)
    missing = [measurement for measurement in measurements if measurement not in saved]
    if not missing:
        return saved
    libraries = {m.library for m in missing} | {
        TRANSPORT_MPI for m in missing if m.mode == TWO_HOSTS
    }
    for name in sorted(libraries - {SHMEM}):
        LIBRARIES[name].install()
    if not args.allow_busy and (busy := find_busy_processes()):
        raise ComparisonError(
            "these processes would spoil the timings; end them, or pass --allow-busy:\n  "
            + "\n  ".join(busy)
        )

    def save_results(results: Results) -> None:
        runner.save_results(args.results, saved | results)

    seconds, time_limit = args.ms / 1000, args.minutes * 60
    return saved | runner.measure(missing, args.rounds, seconds, time_limit, save_results)


def _load_other_machine(path: Path) -> tuple[str, list[Report]]:
    """Return a machine's description, and its reports of the rows with one PE per core."""
    machine, results = runner.load_results(path)
    selection = Selection(core_count=max((m.pes for m in results), default=0))
    reports = [suite.make_report(selection, results) for suite in CORE_SUITES.values()]
    return machine, [report for report in reports if report.cases]


def _run_comparison(args: argparse.Namespace) -> None:
    # Imported here, so that a missing matplotlib fails before the measurements.
    write_docs = write_pages if args.write_docs else None
    other_machines = list(map(_load_other_machine, args.merge))
    selection = Selection(args.ops, args.sizes, args.pes, args.peers)
    by_suite = {name: SUITES[name].list_measurements(selection) for name in args.rows or SUITES}
    suites = [SUITES[name] for name in args.rows or SUITES if by_suite[name]]
    if not suites:
        raise ComparisonError("no row has a cell that matches these filters")
    measurements = list(dict.fromkeys(m for batch in by_suite.values() for m in batch))
    results = _get_results(measurements, args)
    reports = [make_full_report(suite, selection, results) for suite in suites]
    if details := tables.format_details(reports):
        print("Times are in microseconds. A ratio is the fastest peer's time over shmem's.")
        print("From 32 KiB up a call includes a read of its target. Below, the root rotates.")
        print("The plain loop has neither.")
        print(f"\n{details}\n")
    if selection != Selection():
        print("These verdicts cover only the selected cells.\n")
    print(tables.format_summary(reports))
    if any(report.cases for report in reports):
        print("\nThe worst cells that are not near their floor:\n")
        print(tables.format_worst_cases(reports))
    for machine, other_reports in other_machines:
        print(f"\nOn {machine}:\n\n{tables.format_summary(other_reports)}")
    if write_docs:
        write_docs(reports, other_machines)
    if failed := [str(measurement) for measurement in measurements if measurement not in results]:
        raise ComparisonError(
            "these failed, and --reuse all tries only them again:\n  " + "\n  ".join(failed)
        )


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(argv)
    try:
        for name in args.install or []:
            LIBRARIES[name].install()
        if not args.install:
            _run_comparison(args)
    except (ComparisonError, subprocess.SubprocessError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1
    return 0
