"""Gives the pytest process shmem's mpi4py if the suite has a test with `mpi4py=True`.

The suite's modules import mpi4py before any marker can be read, so their text decides.
"""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from shmem.bootstrap import mpi4py_alias

_MARKER_ARGUMENT = re.compile(rb"\bmpi4py\s*=\s*True\b")


def activate_alias_if_used(config: pytest.Config) -> None:
    is_used = mpi4py_alias.read_setting(os.environ)
    if is_used is None:
        is_used = any(_MARKER_ARGUMENT.search(path.read_bytes()) for path in _list_sources(config))
    if is_used:
        mpi4py_alias.activate()


def _list_sources(config: pytest.Config) -> Iterator[Path]:
    """Yield the Python files that pytest may collect. Its own list does not exist yet."""
    directory = config.invocation_params.dir
    roots = [
        directory / path.partition("::")[0] for path in config.known_args_namespace.file_or_dir
    ]
    if not roots and directory == config.rootpath:
        roots = [path for glob in config.getini("testpaths") for path in directory.glob(glob)]
    for root in roots or [directory]:
        if root.is_file():
            yield root
        for parent, directories, names in root.walk():
            for pattern in config.getini("norecursedirs"):
                directories[:] = fnmatch.filterfalse(directories, pattern)
            if "pyvenv.cfg" in names:
                directories.clear()
            yield from filter(
                Path.is_file, (parent / name for name in fnmatch.filter(names, "*.py"))
            )
