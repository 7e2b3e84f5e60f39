"""The part of a pytest session that a PE needs: assertion rewriting, fixtures and log capture.

It loads no installed plugin and runs no hook of a conftest.py, since those act once per session.
"""

import contextlib
import functools
import os
import pdb
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import pytest
from _pytest import assertion
from _pytest.config import _prepareconfig
from _pytest.fixtures import FixtureManager, FuncFixtureInfo
from _pytest.logging import LoggingPlugin
from _pytest.pathlib import import_path
from _pytest.runner import SetupState
from _pytest.scope import Scope
from _pytest.terminal import TerminalReporter

from shmem.launcher import debugger
from shmem.launcher.pytest.fixture_transfer import FixtureSource, FixtureValue

# Their hooks around a test have already run in the pytest process.
_BLOCKED_PLUGINS = ("skipping", "unraisableexception", "threadexception")
# The pytest process owns the terminal and the log file.
_OVERRIDDEN_SETTINGS = {"color": "no", "log_cli": False, "log_cli_level": None, "log_file": ""}


def _is_plain_data(value: object) -> bool:
    """Return whether `value` can be unpickled before any of the suite's modules is imported."""
    if type(value) in (list, tuple, set):
        return all(map(_is_plain_data, value))  # type: ignore[call-overload]
    return type(value) in (type(None), bool, int, float, str) or isinstance(value, Path)


def serialize_settings(config: Any) -> bytes:
    """Pickle the root directory, command-line options and ini values of `config`."""
    options, ini_values = dict(vars(config.option)), {}
    for flag in getattr(config._parser, "_opt2dest", None) or config._opt2dest:
        options[flag] = config.getoption(flag, None)
    for name in config._parser._inidict:
        with contextlib.suppress(Exception):  # an invalid value that the suite never reads
            ini_values[name] = config.getini(name)
    options, ini_values = (
        {name: value for name, value in values.items() if _is_plain_data(value)}
        | _OVERRIDDEN_SETTINGS
        for values in (options, ini_values)
    )
    return pickle.dumps((config.rootpath, options, ini_values))


class RemoteSession:
    def __init__(self, settings: bytes) -> None:
        root, options, ini_values = pickle.loads(settings)
        arguments = ["-c", os.devnull, f"--rootdir={root}", "--noconftest", "-s"]
        arguments += [f"--assert={options['assertmode']}"]
        arguments += [f"-pno:{name}" for name in _BLOCKED_PLUGINS]
        with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
            for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
                os.environ.pop(name, None)
            self.config = config = _prepareconfig(arguments)
        vars(config.option).update(options)
        config._inicache.update(ini_values)
        config.pluginmanager.register(TerminalReporter(config), "terminalreporter")
        config.pluginmanager.register(LoggingPlugin(config), "logging-plugin")
        self._session = pytest.Session.from_config(config)
        self._session._fixturemanager = FixtureManager(self._session)
        pdb.set_trace = debugger.set_trace  # type: ignore[assignment]
        self._modules: dict[Path, ModuleType] = {}
        # pytest explains comparisons only while this hook is suspended.
        item: Any = SimpleNamespace(config=config, ihook=config.hook)
        self._assertion_hook = assertion.pytest_runtest_protocol(item)
        next(self._assertion_hook)

    def import_file(self, path: Path) -> ModuleType:
        """Import a test module or a conftest.py as the pytest process did."""
        if path not in self._modules:
            other = sys.modules.get("conftest")
            if path.name == "conftest.py" and other and other.__file__ != str(path):
                del sys.modules["conftest"]  # outside packages, all have this name
            self._modules[path] = import_path(
                path,
                mode=self.config.option.importmode,
                root=self.config.rootpath,
                consider_namespace_packages=self.config.getini("consider_namespace_packages"),
            )
        return self._modules[path]

    def create_item(
        self, path: Path, name: str, function_name: str, call: bytes
    ) -> pytest.Function:
        """Return the item of a test, with the fixtures that `serialize_call` pickled."""
        parent: Any = pytest.Module.from_parent(self._session, path=path)
        parent.obj = owner = self.import_file(path)
        instance, setup_names, sources, parameters = pickle.loads(call)
        if instance is not None:
            parent = pytest.Class.from_parent(parent, name=type(instance).__name__)
            parent.obj, owner = type(instance), instance
        item = pytest.Function.from_parent(
            parent,
            name=name,
            originalname=function_name,
            callobj=getattr(owner, function_name),
            fixtureinfo=FuncFixtureInfo((), (), setup_names, {}),
        )
        item._instance = instance
        item.callspec = SimpleNamespace(  # type: ignore[assignment]
            id=name.partition("[")[2].removesuffix("]"),
            params=parameters,
            indices=dict.fromkeys(parameters, 0),
            _arg2scope=dict.fromkeys(parameters, Scope.Function),
        )
        self._session._setupstate = SetupState()
        lookup = functools.partial(self._define_fixtures, sources, instance)
        self._session._fixturemanager.getfixturedefs = functools.cache(lookup)  # type: ignore[method-assign]
        return item

    def release_item(self) -> None:
        """Drop the references to the last item, whose fixtures may hold heap arrays."""
        vars(self._session._fixturemanager).pop("getfixturedefs", None)

    def _define_fixtures(
        self, sources: Mapping[str, list[FixtureSource]], instance: object, name: str, item: object
    ) -> list[pytest.FixtureDef[Any]]:
        __tracebackhide__ = True
        if name == "request":  # pytest 8.1 supplies it only after a failed lookup
            return []
        if not sources.get(name):
            pytest.fail(f"on PEs, fixture {name} must be a parameter of the test or of a fixture")
        definitions = []
        for source in sources[name]:
            function: Callable[..., object]
            if isinstance(source, FixtureValue):
                function = lambda value=source.value: value  # noqa: E731
            else:
                function = source.load(self.import_file, instance)
            # The scope is one test, as is the job. pytest 8 lacks the parameter that 9 asks for.
            with warnings.catch_warnings(action="ignore"):
                arguments: Any = self.config, "", name, function, "function", None
                definitions.append(pytest.FixtureDef(*arguments, _ispytest=True))
        return definitions


get_remote_session = functools.cache(RemoteSession)
