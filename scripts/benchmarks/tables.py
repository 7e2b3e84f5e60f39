"""Reports as Markdown tables, aligned so that they also read well on a terminal."""

from shmem.bench.library import MEMORY_KINDS

from .libraries import LIBRARIES
from .suite_types import Report
from .targets import BOUND_TOLERANCE, CaseResult, Pair, format_size

WORST_CASE_COUNT = 15
STATES = {True: "met", False: "missed", None: "not measured"}


def format_summary(reports: list[Report]) -> str:
    lines = [
        [
            report.name,
            report.title,
            status.target,
            status.measured,
            status.plain,
            STATES[status.met],
        ]
        for report in reports
        for status in report.statuses
    ]
    header = ["Row", "Work", "Target", "Measured", "Plain loop", "State"]
    return _format_table(header, lines, text_columns=len(header))


def format_worst_cases(reports: list[Report]) -> str:
    """Rank the cases of all suites by their lowest ratio, except those near their lower bound."""
    suites = {}  # keyed by case, since several suites may share one
    for report in reports:
        for case in report.cases:
            if case.get_time() > BOUND_TOLERANCE * (case.lower_bound or 0):
                suites.setdefault(repr(case), (report.name, case))
    lines = []
    for suite, case in sorted(suites.values(), key=lambda entry: entry[1].get_ratio()):
        peer = min(case.peer_times, key=case.peer_times.__getitem__)
        times = [case.peer_times[peer], case.lower_bound, *map(case.shmem_times.get, MEMORY_KINDS)]
        line = [suite, case.operation, LIBRARIES[peer].title, format_size(case.size), str(case.pes)]
        lines.append([*line, *map(_format_us, times), f"{case.get_ratio():.2f}x"])
    header = ["Row", "Operation", "Fastest peer", "Size", "PEs", "Peer", "Floor"]
    header += [*map(str.capitalize, MEMORY_KINDS), "Ratio"]
    return _format_table(header, lines[:WORST_CASE_COUNT], text_columns=3)


def format_details(reports: list[Report]) -> str:
    """Return a table per suite, except for a suite whose cases are all in earlier tables."""
    sections = []
    printed_cases: list[CaseResult] = []
    for report in reports:
        if any(case not in printed_cases for case in report.cases):
            table = _format_case_table(report.cases)
            printed_cases += report.cases
        elif report.pairs:
            table = _format_pair_table(report.pairs)
        else:
            continue
        sections.append(f"## {report.name}: {report.title}\n\n{table}")
    return "\n\n".join(sections)


def _format_case_table(cases: list[CaseResult]) -> str:
    peers = [name for name in LIBRARIES if any(name in case.peer_times for case in cases)]
    memories = list(cases[0].shmem_times)
    has_lower_bound = any(case.lower_bound for case in cases)
    header = ["Operation", "Size", "PEs", *(LIBRARIES[name].title for name in peers)]
    header += ["Floor"] * has_lower_bound + [memory.capitalize() for memory in memories]
    header += [f"{memory.capitalize()} ratio" for memory in memories]
    has_plain = any(case.plain for case in cases)
    header += ["Plain: peer", *(f"Plain: {memory}" for memory in memories)] * has_plain
    lines = []
    for case in cases:
        times = [case.peer_times.get(name) for name in peers] + [case.lower_bound] * has_lower_bound
        times += case.shmem_times.values()
        line = [case.operation, format_size(case.size), str(case.pes), *map(_format_us, times)]
        line += [f"{case.get_ratio(memory):.2f}x" for memory in memories]
        if plain := case.plain:
            line.append(_format_us(min(plain.peer_times.values())))
            line += [
                f"{_format_us(plain.get_time(m))} ({plain.get_ratio(m):.2f}x)" for m in memories
            ]
        lines.append(line + ["-"] * (len(header) - len(line)))
    return _format_table(header, lines, text_columns=1)


def _format_pair_table(pairs: list[Pair]) -> str:
    lines = []
    for pair in pairs:
        first = pair.first
        format_value = _format_mib if first.operation.endswith("/memory") else _format_us
        line = [first.operation, first.memory, f"{first.size:,}", str(first.pes)]
        lines.append([*line, *map(format_value, pair.results.values()), f"{pair.ratio:.2f}x"])
    header = ["Operation", "Arrays", "Size", "PEs", *pairs[0].results, "Ratio"]
    return _format_table(header, lines, text_columns=2)


def _format_mib(nbytes: float) -> str:
    return f"{nbytes / 2**20:.1f} MiB"


def _format_us(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value = seconds * 1e6
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _format_table(header: list[str], lines: list[list[str]], text_columns: int) -> str:
    """The columns after the first `text_columns` hold numbers, and align right."""
    columns = []
    for index, (title, *texts) in enumerate(zip(header, *lines, strict=True)):
        width = max(map(len, [title, *texts]))
        is_text = index < text_columns
        rule = "-" * (width - 1) + ("-" if is_text else ":")
        align = str.ljust if is_text else str.rjust
        columns.append([align(text, width) for text in (title, rule, *texts)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
