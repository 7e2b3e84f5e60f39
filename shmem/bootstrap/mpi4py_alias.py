"""The alias under which `import mpi4py` gives `shmem.mpi4py`.

A launcher puts `DIRECTORY` on PYTHONPATH, so the alias works for any command and its subprocesses.
That directory holds a module `mpi4py`, which calls `activate`, and metadata for version checks.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any
lazy from importlib.util import find_spec

VARIABLE = "SHMEM_MPI4PY"
VERSION = "4.1.2"  # of the mpi4py whose interface this is
DIRECTORY = os.path.join(os.path.dirname(__file__), "alias_path")

_SETTINGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_SETTINGS |= dict.fromkeys(("0", "false", "no", "off"), False)

_hidden_modules: dict[str, ModuleType] = {}  # those of the mpi4py that is not in effect


def read_setting(environment: Mapping[str, str]) -> bool | None:
    """Return whether `environment` turns the alias on, or None if it does not say."""
    text = environment.get(VARIABLE, "").strip().lower()
    if text and text not in _SETTINGS:
        raise ValueError(f"{VARIABLE} must be 1 or 0, not {environment[VARIABLE]!r}")
    return _SETTINGS.get(text)


def make_variables(environment: Mapping[str, str], pe: int, n_pes: int) -> dict[str, str]:
    """Return the variables that give a PE with `environment` the alias."""
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    others = [entry for entry in entries if entry != DIRECTORY] if any(entries) else []
    return {
        VARIABLE: "1",
        "PYTHONPATH": os.pathsep.join([DIRECTORY, *others]),
        "PMI_RANK": str(pe),  # libraries read these two to learn that they run under MPI
        "PMI_SIZE": str(n_pes),
    }


class _AliasImporter:
    """The finder and loader that resolves `mpi4py.x` to the module `shmem.mpi4py.x` itself."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "mpi4py.rc":  # an object that programs may import as a module
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name.partition(".")[0] != "mpi4py" or not (real := find_spec(f"shmem.{name}")):
            return None
        spec = ModuleSpec(name, self, origin=real.origin, loader_state=real)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Let the import system make a placeholder, whose attributes it overwrites."""

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        if name == "mpi4py.rc":
            sys.modules[name] = sys.modules["mpi4py"].rc
        else:
            sys.modules[name] = importlib.import_module(f"shmem.{name}")
        if name == "mpi4py":  # libraries look for this entry, which `from ... import MPI` skips
            sys.modules["mpi4py.MPI"] = importlib.import_module("shmem.mpi4py.MPI")

    def get_code(self, name: str) -> CodeType:
        """Return the code that `python -m name` runs."""
        real: Any = find_spec(f"shmem.{name}")
        code: CodeType = real.loader.get_code(real.name)
        return code


_importer = _AliasImporter()


def _swap_modules() -> None:
    names = [name for name in sys.modules.copy() if name.partition(".")[0] == "mpi4py"]
    visible = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(_hidden_modules)
    _hidden_modules.clear()
    _hidden_modules.update(visible)


def activate() -> None:
    """Make later imports of mpi4py in this process give shmem's."""
    if _importer not in sys.meta_path:
        _swap_modules()
        sys.meta_path.insert(0, _importer)
    if DIRECTORY not in sys.path:
        sys.path.insert(min(1, len(sys.path)), DIRECTORY)  # the first entry is the program's


def deactivate() -> None:
    """Make later imports of mpi4py in this process give the installed one."""
    if _importer in sys.meta_path:
        sys.meta_path.remove(_importer)
        _swap_modules()
    sys.path[:] = [entry for entry in sys.path if entry != DIRECTORY]


@contextmanager
def suspended() -> Iterator[None]:
    """Make imports of mpi4py in the block give the installed one."""
    is_on = _importer in sys.meta_path or DIRECTORY in sys.path
    deactivate()
    try:
        yield
    finally:
        if is_on:
            activate()
