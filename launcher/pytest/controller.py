"""The plugin's part in the pytest process: it reuses worker pools and reports test outcomes."""

import functools
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from shmem.bootstrap import mpi4py_alias
from shmem.launcher.failure_summary import format_summaries
from shmem.launcher.output import STREAMS
from shmem.launcher.pool.worker_pool import CallResult, Failure, WorkerPool
from shmem.launcher.pytest import remote_test
from shmem.launcher.pytest.fixture_placement import FixturePlacement
from shmem.launcher.pytest.fixture_transfer import serialize_call
from shmem.launcher.pytest.remote_session import serialize_settings
from shmem.launcher.rendezvous import check_pe_count, check_timeout
from shmem.launcher.sinks import CaptureSink, PrintSink

# One pool serves every PE count; only a different `env` needs another.
_MAX_POOLS = 3
_EXIT_TIMEOUT_SECONDS = 5.0


def _read_marker(
    marker: pytest.Mark, count: object, default_timeout: float
) -> tuple[int, float, dict[str, str]]:
    if unknown := marker.kwargs.keys() - {"timeout", "env", "mpi4py"}:
        raise TypeError(f"unknown argument {min(unknown)}; there are timeout, env and mpi4py")
    if count not in marker.args:  # a marker in pytest.param cannot parametrize
        if len(marker.args) != 1:
            raise TypeError("give the numbers of PEs, as in pes(2, 4); in pytest.param, only one")
        count = marker.args[0]
    check_pe_count(count)
    timeout = marker.kwargs.get("timeout")
    check_timeout(timeout := default_timeout if timeout is None else timeout)
    variables = marker.kwargs.get("env") or {}
    if not isinstance(variables, Mapping):
        raise TypeError(f"env must map names to values, not be {variables!r}")
    if _is_mpi_test(marker):
        # MPI programs keep their rank and size in module globals, so each count gets its own pool.
        variables = {**variables, mpi4py_alias.VARIABLE: 1, "PMI_SIZE": count}
    return int(count), timeout, {name: str(value) for name, value in variables.items()}  # type: ignore[call-overload]


class TestController:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = serialize_settings(config)
        self._placement = FixturePlacement()
        config.pluginmanager.register(self._placement)
        self._pools: dict[frozenset[tuple[str, str]], WorkerPool] = {}  # in LRU order
        # For each failed test, pytest's report from the root-cause PE, with its source lines.
        self.remote_reports: dict[pytest.Item, Any] = {}

    def redirect_setup(self, item: pytest.Function, marker: pytest.Mark) -> None:
        """Keep pytest from setting up the fixtures of `item` that run on the PEs."""
        set_up = self._placement.set_up_local_fixtures
        item.setup = functools.partial(set_up, item, _is_mpi_test(marker))  # type: ignore[method-assign]

    def run(self, item: pytest.Function, marker: pytest.Mark, count: object) -> None:
        __tracebackhide__ = True
        try:
            default_timeout = float(self._config.getini("pes_timeout"))
            n_pes, timeout, variables = _read_marker(marker, count, default_timeout)
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"@pytest.mark.pes: {error}", pytrace=False) from None
        runs_on_pes = self._placement.runs_on_pes
        call = serialize_call(
            item, lambda fixture: runs_on_pes(item, fixture, _is_mpi_test(marker))
        )
        test = remote_test.RemoteTest.from_item(item, self._settings, call)
        output = PrintSink(tag=True) if self._config.getoption("capture") == "no" else CaptureSink()
        try:
            with ExitStack() as cleanup:
                pool = self._acquire_pool(key := frozenset(variables.items()))
                cleanup.callback(pool.close, output)
                result = pool.call(
                    test.run, (), n_pes, timeout, output, test.describe, self._suspend_capture
                )
                if result.reusable and all(map(_is_skip, result.failures)):
                    cleanup.pop_all()
                    self._pools[key] = pool
        finally:
            if isinstance(output, CaptureSink):
                for pe in range(n_pes):
                    for stream in STREAMS:
                        text = output.get_text(pe, stream)
                        item.add_report_section("call", f"{stream} of PE {pe}", text)
        if result.has_quit_debugger:
            pytest.exit("Quitting debugger")
        _forward_records(item, result)
        if result.failures:
            _raise_root_cause(item, result.failures, n_pes, self.remote_reports)

    @contextmanager
    def _suspend_capture(self) -> Iterator[None]:
        with ExitStack() as stack:
            if manager := self._config.pluginmanager.getplugin("capturemanager"):
                manager.suspend(in_=True)
                stack.callback(manager.resume)
            yield

    def _acquire_pool(self, key: frozenset[tuple[str, str]]) -> WorkerPool:
        if (pool := self._pools.pop(key, None)) is not None:
            if pool.is_healthy():
                return pool
            pool.close(CaptureSink())
        if len(self._pools) == _MAX_POOLS:
            oldest = next(other for other in self._pools if other)  # keeps the default pool
            self._pools.pop(oldest).close(CaptureSink(), _EXIT_TIMEOUT_SECONDS)
        # With equal hash seeds, all PEs iterate over a set of strings in the same order.
        seed = os.environ.get("PYTHONHASHSEED", "")
        variables = {"PYTHONHASHSEED": seed if seed.isdigit() else "0", **dict(key)}
        return WorkerPool(1, variables, [remote_test.__name__])

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close(CaptureSink(), _EXIT_TIMEOUT_SECONDS)


def _is_mpi_test(marker: pytest.Mark) -> bool:
    return bool(marker.kwargs.get("mpi4py"))


def _forward_records(item: pytest.Function, result: CallResult) -> None:
    """Add each PE's captured log to `item`, and each distinct warning to pytest's summary."""
    outcomes = {pe: pickle.loads(value) for pe, value in result.values.items()}
    outcomes |= {failure.report.pe: failure.description for failure in result.failures}
    distinct_warnings: dict[Any, None] = {}
    for pe, outcome in sorted(outcomes.items()):
        if outcome is not None:
            distinct_warnings |= dict.fromkeys(outcome.warnings)
            for phase, kind, text in outcome.sections:
                item.add_report_section(phase, f"{kind} of PE {pe}", text)
    for warning in distinct_warnings:
        warnings.showwarning(*warning)


def _is_skip(failure: Failure) -> bool:
    return failure.description is not None and failure.description.status in ("skip", "xfail")


def _raise_root_cause(
    item: pytest.Function, failures: list[Failure], n_pes: int, reports: dict[pytest.Item, Any]
) -> None:
    """Raise the root cause's outcome. A skip on one PE does not hide a failure on another."""
    __tracebackhide__ = True
    root_cause = min(failures, key=lambda failure: (failure.report.is_secondary, _is_skip(failure)))
    outcome = root_cause.description
    if outcome is None:  # a crash or a timeout
        pytest.fail(root_cause.report.traceback, pytrace=False)
    if outcome.status == "skip":
        raise pytest.skip.Exception(outcome.message, _use_item_location=True)
    if outcome.status == "xfail":
        pytest.xfail(outcome.message)
    others = (failure.report for failure in failures if failure is not root_cause)
    summaries = format_summaries(others).rstrip()
    outcome.report.addsection(f"PE {root_cause.report.pe} of {n_pes} failed first", summaries)
    reports[item] = outcome.report
    if outcome.status == "fail":
        pytest.fail(outcome.message)
    raise root_cause.error  # its type matters to xfail(raises=...)
