"""The plugin's part on a PE: it runs a test with its fixtures, and describes the outcome."""

import contextlib
import functools
import inspect
import os
import pickle
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import SkipTest

import pytest
from _pytest._code import filter_traceback
from _pytest.skipping import evaluate_xfail_marks

from shmem.launcher.pool import serialization
from shmem.launcher.pool.worker import abort_active_job
from shmem.launcher.pytest.hypothesis_examples import synchronize_hypothesis
from shmem.launcher.pytest.remote_debugging import create_debugger, run_post_mortem
from shmem.launcher.pytest.remote_session import get_remote_session
from shmem.system.user_frames import hide_internal_frames


class TestOutcome(NamedTuple):
    status: str  # pass, skip, xfail, fail (by pytest.fail) or error
    warnings: list[tuple[str, type[Warning], str, int]]  # the arguments of `showwarning`
    sections: list[tuple[str, str, str]]  # the arguments of `add_report_section`
    message: str = ""
    report: Any = None


@dataclass
class RemoteTest:
    """One test, ready to be sent to the PEs."""

    settings: bytes  # from `serialize_settings`
    call: bytes  # from `serialize_call`
    module_path: Path
    name: str
    function_name: str
    argument_names: tuple[str, ...]
    warning_filters: bytes  # pickled, since a category may be a class of the test module
    rewritten_modules: list[str]
    max_examples: int | None  # for a Hypothesis test; a conftest.py may have chosen the profile
    uses_post_mortem: bool
    outcome: TestOutcome = field(default_factory=lambda: TestOutcome("pass", [], []))

    @classmethod
    def from_item(cls, item: pytest.Function, settings: bytes, call: bytes) -> RemoteTest:
        hypothesis = getattr(item.obj, "_hypothesis_internal_use_settings", None)
        rewritten = getattr(item.config.pluginmanager.rewrite_hook, "_rewritten_names", {})
        return cls(
            settings,
            call,
            item.path,
            item.name,
            item.originalname,
            item._fixtureinfo.argnames,
            serialization.dumps(warnings.filters),
            # pytest rewrites its plugins too, which are installed and not the user's code.
            [
                name
                for name, path in rewritten.items()
                if name.partition(".")[0] != "shmem" and "site-packages" not in path.parts
            ],
            hypothesis.max_examples if hypothesis and hasattr(item.obj, "hypothesis") else None,
            item.config.getoption("usepdb", False) and not evaluate_xfail_marks(item),
        )

    def run(self) -> TestOutcome:
        __tracebackhide__ = True
        session = get_remote_session(self.settings)
        pytest.register_assert_rewrite(*(set(self.rewritten_modules) - sys.modules.keys()))
        item = session.create_item(self.module_path, self.name, self.function_name, self.call)
        with warnings.catch_warnings(record=True) as records:
            warnings.filters[:] = pickle.loads(self.warning_filters)  # type: ignore[index]
            try:
                self._run_phases(item)
            finally:
                session.release_item()
                self.outcome.sections.extend(item._report_sections)
                self.outcome.warnings.extend(
                    (str(record.message), record.category, record.filename, record.lineno)
                    for record in records
                )
        return self.outcome

    def _run_phases(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        item.runtest = functools.partial(self._call_test, item)  # type: ignore[method-assign]
        try:
            item.ihook.pytest_runtest_setup(item=item)
            item.ihook.pytest_runtest_call(item=item)
        except BaseException as error:
            if self.uses_post_mortem and (report := self.describe(error).report):
                frames = _filter_user_frames(pytest.ExceptionInfo.from_exception(error))
                run_post_mortem(item.config, error, report, frames)
            abort_active_job(error)  # a collective in a teardown would pair with the test's
            with contextlib.suppress(Exception):
                item.ihook.pytest_runtest_teardown(item=item, nextitem=None)
            raise
        item.ihook.pytest_runtest_teardown(item=item, nextitem=None)

    def _call_test(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        _reject_installed_mpi4py(inspect.unwrap(item.function))
        with pytest.MonkeyPatch.context() as patch:
            if self.max_examples is not None:
                synchronize_hypothesis(item.function, self.max_examples, patch)
            arguments = {name: item.funcargs[name] for name in self.argument_names}
            test = functools.partial(item.obj, **arguments)
            result = (
                create_debugger(item.config).runcall(test) if item.config.option.trace else test()
            )
        if inspect.iscoroutine(result) or inspect.isasyncgen(result):
            pytest.fail("an async test does not run on PEs; call asyncio.run in a plain one")

    def describe(self, error: BaseException) -> TestOutcome:
        outcome = self.outcome._replace(message=str(error))
        if isinstance(error, pytest.skip.Exception | SkipTest):
            return outcome._replace(status="skip")
        if isinstance(error, pytest.xfail.Exception):
            return outcome._replace(status="xfail")
        hide_internal_frames(error)
        option = get_remote_session(self.settings).config.option
        style: Any = "long" if option.tbstyle == "auto" else option.tbstyle
        if isinstance(error, pytest.fail.Exception) and not error.pytrace:
            style = "value"
        report = pytest.ExceptionInfo.from_exception(error).getrepr(
            showlocals=option.showlocals, style=style, tbfilter=_filter_user_frames, funcargs=True
        )
        status = "fail" if isinstance(error, pytest.fail.Exception) else "error"
        return outcome._replace(status=status, report=report)


def _reject_installed_mpi4py(test: Any) -> None:
    """Fail a test that would pass as several MPI jobs of one rank each."""
    module = sys.modules.get("mpi4py.MPI")
    if module is None or module.__name__ != "mpi4py.MPI" or os.environ["WORLD_SIZE"] == "1":
        return
    if any(test.__globals__.get(name) is module for name in test.__code__.co_names):
        pytest.fail("the test uses mpi4py: add mpi4py=True to its marker", pytrace=False)


def _filter_user_frames(info: pytest.ExceptionInfo[BaseException]) -> Any:
    """Drop pytest's and shmem's frames, and shorten all others but the first and the last."""
    frames = info.traceback.filter(filter_traceback).filter(info) or info.traceback
    frames[1:-1] = [frame.with_repr_style("short") for frame in frames[1:-1]]
    return frames
