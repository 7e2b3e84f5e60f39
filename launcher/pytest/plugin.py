"""`@pytest.mark.pes(2, 4)`: run a test's body on real PEs.

Every pytest run in the environment loads this module, so it contains only the hooks. The rest is
imported when a marked test is collected. `lazy import` would not defer that, because pytest reads
every attribute of a plugin.
"""

import importlib.util
import sys
from collections.abc import Generator
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from shmem.launcher.pytest.controller import TestController

_COUNT_PARAMETER = "shmem_pe_count"
_CONTROLLER: pytest.StashKey[TestController] = pytest.StashKey()


class _Mpi4pyFinder:
    """Chooses between the installed mpi4py and shmem's when the suite first imports it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def uninstall(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "mpi4py":
            return None
        from shmem.launcher.pytest.mpi4py_suite import activate_alias_if_used

        self.uninstall()
        activate_alias_if_used(self._config)
        return importlib.util.find_spec(name)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    sys.meta_path.insert(0, finder := _Mpi4pyFinder(early_config))
    early_config.add_cleanup(finder.uninstall)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("pes_timeout", "seconds that a test marked with pes may take", default="120")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "pes(*counts, timeout=None, env=None, mpi4py=False): run the test on these numbers of PEs",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("pes")
    if marker is not None and marker.args:
        metafunc.fixturenames.append(_COUNT_PARAMETER)
        metafunc.parametrize(_COUNT_PARAMETER, marker.args, ids=lambda count: f"{count}pes")


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("pes") for item in session.items):
        _get_controller(session.config)  # it must observe the fixtures of earlier tests


def _get_controller(config: pytest.Config) -> TestController:
    if _CONTROLLER not in config.stash:
        from shmem.launcher.pytest.controller import TestController

        config.stash[_CONTROLLER] = TestController(config)
        config.add_cleanup(config.stash[_CONTROLLER].close)
    return config.stash[_CONTROLLER]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if (marker := item.get_closest_marker("pes")) and isinstance(item, pytest.Function):
        from unittest import TestCase

        # Such a method never reaches pytest_pyfunc_call, so it would pass without running on PEs.
        if isinstance(item.instance, TestCase):
            pytest.fail("@pytest.mark.pes does not work on unittest.TestCase", pytrace=False)
        _get_controller(item.config).redirect_setup(item, marker)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("pes")
    if marker is None:
        return None
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    _get_controller(pyfuncitem.config).run(pyfuncitem, marker, parameters.get(_COUNT_PARAMETER))
    return True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    controller = item.config.stash.get(_CONTROLLER, None)
    if call.when == "call" and controller and item in controller.remote_reports:
        report.longrepr = controller.remote_reports.pop(item)
        if item.config.getoption("usepdb", False):
            call.excinfo = None  # the debugger has already stopped on the PE
    return report
