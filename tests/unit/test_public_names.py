"""The names that `shmem` and `shmem.api` export."""

import pkgutil
import subprocess
import sys
from importlib import import_module
from types import ModuleType

import shmem
import shmem.api


def test_all_lists_exactly_the_names_of_the_api():
    exported = [
        name
        for name, value in vars(shmem.api).items()
        if not name.startswith("_") and not isinstance(value, ModuleType)
    ]
    assert sorted(shmem.__all__) == sorted(exported)


def test_api_submodules_are_not_shadowed():
    for submodule in pkgutil.iter_modules(shmem.api.__path__):
        assert getattr(shmem.api, submodule.name) is import_module(f"shmem.api.{submodule.name}")


def test_import_loads_numpy_only_for_a_public_name():
    program = (
        "import shmem, sys; print(hasattr(shmem, 'dispatch'), 'numpy' in sys.modules); "
        "shmem.put; print('numpy' in sys.modules, '__getattr__' in vars(shmem))"
    )
    output = subprocess.check_output([sys.executable, "-P", "-c", program], text=True, timeout=60)
    assert output.split() == ["False", "False", "True", "False"]


def test_kernels_attribute_loads_after_an_interrupted_import():
    program = """
import contextlib, importlib, shmem
import_module = importlib.import_module

def interrupt_import(name, package=None):
    if name == "shmem.kernels":
        raise KeyboardInterrupt
    return import_module(name, package)

importlib.import_module = interrupt_import
with contextlib.suppress(KeyboardInterrupt):
    shmem.put
importlib.import_module = import_module
print(shmem.kernels.__name__)
"""
    output = subprocess.check_output([sys.executable, "-P", "-c", program], text=True, timeout=60)
    assert output.split() == ["shmem.kernels"]
