"""One short text for the failures or the stacks of many PEs, in which equal parts appear once."""

import re
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from shmem.launcher.root_cause import get_sort_key
from shmem.system.errors import format_pes
from shmem.system.failure_report import FailureReport
from shmem.system.user_frames import Frame, find_call_site, is_hidden_file

_MAX_MESSAGES_PER_STACK = 4
# The output of `faulthandler`.
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) (.*)\(most recent call first\):$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))")


def _group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _format_label(reports: list[FailureReport]) -> str:
    pes, call_site = format_pes(sorted({report.pe for report in reports})), reports[0].call_site
    return f"{pes} in {call_site}" if call_site else pes


def format_summaries(reports: Iterable[FailureReport]) -> str:
    """Return a line for each distinct error and call site."""
    groups = _group_by(sorted(reports), lambda report: (report.summary, report.call_site))
    return "".join(f"{_format_label(group)}: {group[0].summary}\n" for group in groups)


def format_failures(reports: Iterable[FailureReport], has_other_cause: bool = False) -> str:
    """Return each distinct traceback once. The root cause's is the last.

    Secondary failures take one line each if a report is primary, or with `has_other_cause`.
    """
    reports = sorted(reports, key=get_sort_key)
    if len(reports) == 1 and not has_other_cause:
        return reports[0].traceback
    text = ""
    if has_other_cause or not all(report.is_secondary for report in reports):
        text = format_summaries(report for report in reports if report.is_secondary)
        reports = [report for report in reports if not report.is_secondary]
    # PEs that share the error of a mismatch or deadlock show it after the last of their stacks.
    for error_group in reversed(_group_by(_group_by(reports, _get_stack), _get_messages)):
        for group in sorted(error_group, key=min):
            text += f"{_format_label(group)}:\n{group[0].stack}"
        text += _format_messages([report for group in error_group for report in group])
    return text


def _get_stack(report: FailureReport) -> tuple[str, str]:
    return report.stack, report.call_site


def _get_messages(reports: list[FailureReport]) -> frozenset[str]:
    return frozenset(report.message for report in reports)


def _format_messages(reports: list[FailureReport]) -> str:
    groups = _group_by(reports, lambda report: report.message)
    if len(groups) == 1:
        return reports[0].message
    shown, omitted = groups[:_MAX_MESSAGES_PER_STACK], groups[_MAX_MESSAGES_PER_STACK:]
    lines = [
        f"[{format_pes(sorted({each.pe for each in group}))}] {group[0].message}" for group in shown
    ]
    if omitted_pes := sorted(report.pe for group in omitted for report in group):
        lines.append(f"[{format_pes(omitted_pes)}] other messages; --log-dir keeps them all\n")
    return "".join(reversed(lines))


def format_stack_dumps(outputs: Mapping[int, str]) -> str:
    """Return the distinct stacks in each PE's `faulthandler` output, in the traceback format."""
    stacks = [(pe, *stack) for pe in sorted(outputs) for stack in _parse_threads(outputs[pe])]
    text = ""
    for group in _group_by(stacks, lambda stack: stack[1:]):
        _, description, frames = group[0]
        pes = format_pes(sorted({pe for pe, _, _ in group}))
        text += f"{pes}{description} (most recent call last):\n"
        text += "".join(traceback.format_list([(*frame, None) for frame in reversed(frames)]))
    return text


def _parse_threads(output: str) -> Iterator[tuple[str, tuple[Frame, ...]]]:
    """Yield a description and the visible frames of each thread, the main thread first."""
    _, *parts = _THREAD.split(_ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), output))
    for index, (header, body) in enumerate(reversed([*zip(parts[::2], parts[1::2], strict=True)])):
        frames = [
            Frame(filename, int(line) if line.isdigit() else 0, function)
            for filename, line, function in _FRAME.findall(body)
        ]
        call_site = find_call_site(frames)
        if call_site.location:
            frames = [frame for frame in frames if not is_hidden_file(frame.filename)]
        elif index:  # one of shmem's threads, or an idle thread of a pool
            continue
        name = re.search(r"\[(.*)\]", header)
        thread = f", thread {name[1] if name else index}" if index else ""
        yield thread + (f" in {call_site}" if call_site.function else ""), tuple(frames)
