"""Fixtures in transit to the PEs: the value of one that has run, or the function of one to run."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from shmem.launcher.pool import serialization
from shmem.launcher.pytest.fixture_placement import PER_PROCESS_FIXTURES, get_definitions


class FixtureValue(NamedTuple):
    value: object


class FunctionReference(NamedTuple):
    """A fixture's function by name. Pickling it would copy the globals that it uses."""

    module: str | Path  # a path for conftest.py and test modules, whose names are ambiguous
    qualified_name: str
    is_decorated: bool  # whether the name refers to the result of `pytest.fixture`


class FixtureFunction(NamedTuple):
    function: FunctionReference | Callable[..., object]
    is_method: bool

    def load(self, import_file: Callable[[Path], ModuleType], instance: object) -> Any:
        function: Any = self.function
        if isinstance(function, FunctionReference):
            module, qualified_name, is_decorated = function
            parent = import_file(module) if isinstance(module, Path) else None
            function = _find_attribute(parent or importlib.import_module(module), qualified_name)  # type: ignore[arg-type]
            function = function.__wrapped__ if is_decorated else function
        return function.__get__(instance) if self.is_method else function


type FixtureSource = FixtureValue | FixtureFunction


def _find_attribute(parent: object, qualified_name: str) -> Any:
    for name in qualified_name.split("."):
        parent = inspect.getattr_static(parent, name, None)
    return parent


def _describe_function(item: pytest.Function, function: Any) -> FixtureFunction:
    is_method = inspect.ismethod(function) and isinstance(item.instance, type(function.__self__))
    if is_method:
        function = function.__func__
    module = sys.modules.get(function.__module__)
    attribute = _find_attribute(module, name := function.__qualname__)
    if function is attribute or function is getattr(attribute, "__wrapped__", None):
        path = Path(getattr(module, "__file__", ""))
        location = path if path == item.path or path.name == "conftest.py" else function.__module__
        function = FunctionReference(location, name, function is not attribute)
    return FixtureFunction(function, is_method)


def serialize_call(
    item: pytest.Function, runs_on_pes: Callable[[pytest.FixtureDef[Any]], bool]
) -> bytes:
    """Pickle the instance of `item`, its fixtures in set-up order, their sources and parameters.

    A source list has one entry for each definition of a name. The test fails if a value that the
    PEs need cannot be pickled.
    """
    argument_names = item._fixtureinfo.argnames
    setup_names = [
        name
        for name in item.fixturenames
        if name in argument_names or any(map(runs_on_pes, get_definitions(item, name)[-1:]))
    ]
    all_parameters = item.callspec.params if hasattr(item, "callspec") else {}
    sources: dict[str, list[FixtureSource]] = {}
    parameters = {}

    def add_fixture(name: str) -> None:
        if name in sources or name == "request":
            return
        chain = sources.setdefault(name, [])
        for definition in reversed(get_definitions(item, name)):
            result = definition.cached_result
            is_local = name not in PER_PROCESS_FIXTURES and not runs_on_pes(definition)
            if is_local and result and result[2] is None:
                chain.insert(0, FixtureValue(result[0]))
                return
            chain.insert(0, _describe_function(item, definition.func))
            if name in all_parameters:
                parameters[name] = all_parameters[name]
            for requested_name in definition.argnames:
                add_fixture(requested_name)
            if name not in definition.argnames:
                return

    for name in setup_names:
        add_fixture(name)
    if "subtests" in sources:
        pytest.fail("the subtests fixture does not work on PEs", pytrace=False)
    try:
        return serialization.dumps((item.instance, setup_names, sources, parameters))
    except Exception:
        for name, chain in sources.items():
            try:
                serialization.dumps((chain, parameters.get(name)))
            except Exception as error:
                message = f"the argument {name} cannot be sent to the PEs: {error}. "
                message += "A fixture defined with shmem.launcher.pe_fixture runs on each PE."
                raise pytest.fail.Exception(message, pytrace=False) from None
        raise
