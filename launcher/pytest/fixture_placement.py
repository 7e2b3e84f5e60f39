"""Decides which fixtures of a marked test run on its PEs. All others run in the pytest process."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import pytest

import shmem

# These act on the process that runs the test, and so does every fixture that requests one.
_PE_FIXTURES = {
    *("caplog", "capsys", "capsysbinary", "capteesys", "capfd", "capfdbinary", "recwarn"),
    *("mocker", "class_mocker", "module_mocker", "package_mocker", "session_mocker"),
}
# The pytest process and each PE have their own instance of these.
PER_PROCESS_FIXTURES = {"monkeypatch", "pytestconfig", "request"}
_SETUP_CLASS_PREFIX = "_xunit_setup_class_fixture"
# A call of one of these functions depends on the job. Fast paths bypass the lifecycle module.
_JOB_FUNCTIONS = {
    "shmem.job.lifecycle": {"start_job", "get_current_job", "get_rank_and_size"},
    "shmem.api.collectives": set(shmem.__all__),
    "shmem.api.messages": set(shmem.__all__),
    "torch.distributed.distributed_c10d": {"init_process_group"},
}
_UNRESERVED_TOOL_IDS = (4, 3)


def pe_fixture(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Define a fixture as `pytest.fixture` does. For a marked test, it runs on each PE."""
    if function is None:
        return functools.partial(pe_fixture, **options)
    function.runs_on_pes = True  # type: ignore[attr-defined]
    return pytest.fixture(function, **options)


class _FixtureMoved(BaseException):
    """Interrupts a fixture in the pytest process that must run on the PEs."""


def get_definitions(item: pytest.Function, name: str) -> list[pytest.FixtureDef[Any]]:
    """Return the definitions of fixture `name`. Each overrides the one before it."""
    definitions = item._fixtureinfo.name2fixturedefs.get(name)
    return list(definitions or item.session._fixturemanager.getfixturedefs(name, item) or ())


class FixturePlacement:
    """A pytest plugin that observes which fixtures use the job, in every test of the session.

    A fixture that an unmarked test has set up stays cached, with the values of a job of one PE.
    """

    def __init__(self) -> None:
        self._job_fixtures: set[pytest.FixtureDef[Any]] = set()
        self._running: list[pytest.FixtureDef[Any]] = []
        self._interrupted_thread: int | None = None  # set while a marked test is set up
        self._tool_id = min(_UNRESERVED_TOOL_IDS, key=lambda id: bool(sys.monitoring.get_tool(id)))
        event = sys.monitoring.events.PY_START
        sys.monitoring.use_tool_id(self._tool_id, "shmem")
        sys.monitoring.register_callback(self._tool_id, event, self._observe_call)
        sys.monitoring.set_events(self._tool_id, event)

    def pytest_unconfigure(self) -> None:
        sys.monitoring.free_tool_id(self._tool_id)

    def _observe_call(self, code: CodeType, offset: int) -> object:
        module_name = sys._getframe(1).f_globals.get("__name__")
        if code.co_qualname not in _JOB_FUNCTIONS.get(str(module_name), ()):
            return sys.monitoring.DISABLE
        self._move_running_fixtures()
        return None

    def _move_running_fixtures(self) -> None:
        self._job_fixtures.update(self._running)
        if self._running and self._interrupted_thread == threading.get_ident():
            raise _FixtureMoved

    def _is_pe_fixture(self, definition: pytest.FixtureDef[Any]) -> bool:
        return (
            definition in self._job_fixtures
            or definition.argname in _PE_FIXTURES
            or definition.argname.startswith(_SETUP_CLASS_PREFIX)
            or hasattr(definition.func, "runs_on_pes")
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Iterator[None]:
        if mpi := sys.modules.get("shmem.mpi4py.MPI"):
            mpi.COMM_WORLD._drop_cache()  # so that reading its rank calls the lifecycle module
        self._running.append(fixturedef)
        try:
            if self._is_pe_fixture(fixturedef):  # requested with `getfixturevalue`
                self._move_running_fixtures()
            return (yield)
        except _FixtureMoved:
            # pytest runs the finalizers of a fixture only if it has a result.
            fixturedef.cached_result = None, None, None
            fixturedef.finish(request)
            raise
        finally:
            self._running.pop()

    def runs_on_pes(
        self, item: pytest.Function, definition: pytest.FixtureDef[Any], is_mpi_test: bool
    ) -> bool:
        """Return whether `definition`, or a fixture that it requests, must run on the PEs."""
        pending, seen = [definition], {definition}
        for fixture in pending:  # the loop appends to it
            if self._is_pe_fixture(fixture) or (is_mpi_test and _is_project_fixture(item, fixture)):
                return True
            for name in fixture.argnames:
                definitions = get_definitions(item, name)
                if fixture in definitions:  # it requests the definition that it overrides
                    del definitions[definitions.index(fixture) :]
                pending += {*definitions[-1:]} - seen
                seen.update(definitions[-1:])
        return False

    def set_up_local_fixtures(self, item: pytest.Function, is_mpi_test: bool) -> None:
        """Replace `item.setup`: set up only the fixtures that run in the pytest process."""
        __tracebackhide__ = True
        self._interrupted_thread = threading.get_ident()
        try:
            for name in item.fixturenames:
                definitions = get_definitions(item, name)
                if not (definitions and self.runs_on_pes(item, definitions[-1], is_mpi_test)):
                    with contextlib.suppress(_FixtureMoved):
                        item.funcargs[name] = item._request.getfixturevalue(name)
        finally:
            self._interrupted_thread = None


def _is_project_fixture(item: pytest.Function, definition: pytest.FixtureDef[Any]) -> bool:
    """Return whether the suite itself defines `definition`, and not an installed plugin."""
    module = definition.func.__module__
    if module.startswith("_pytest."):
        return definition.argname.startswith("_xunit_")
    return "site-packages" not in str(getattr(sys.modules.get(module), "__file__", ""))
