"""Extends a running coverage.py measurement to the PEs, whose data returns with their replies.

A worker may be killed after any task, so it cannot leave a data file to its exit handlers.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

# With these, coverage.py would start a second measurement in each worker.
STARTUP_VARIABLES = ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG")

# The executed lines of each file, or its arcs under branch coverage.
type FileData = dict[str, list[Any]]


def _get_measurement() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage and coverage.Coverage.current()


def get_configuration() -> str | None:
    """Return the configuration of this process's measurement, if one is running."""
    measurement = _get_measurement()
    return measurement.config.serialize() if measurement else None


def merge_data(files: FileData) -> None:
    """Add a PE's `files` to this process's measurement, in its current context."""
    if files and (measurement := _get_measurement()):
        data = measurement._data  # `get_data` would scan the source tree and warn at each call
        (data.add_arcs if measurement.config.branch else data.add_lines)(files)


@functools.cache
def _create_measurement(configuration: str) -> Any:
    import coverage

    measurement = coverage.Coverage(data_file=None, config_file=f":data:{configuration}")
    measurement.set_option("run:patch", [])
    measurement.set_option("run:sigterm", False)
    measurement.set_option("run:parallel", False)
    measurement._warn_no_data = measurement._warn_unimported_source = False
    return measurement


@contextlib.contextmanager
def measure(configuration: str | None) -> Iterator[FileData]:
    """Measure the block if there is a `configuration`. The yielded dict is filled at its end."""
    files: FileData = {}
    if configuration is None:
        yield files
        return
    measurement = _create_measurement(configuration)
    with measurement.collect():
        yield files
    measurement._collector.flush_data()
    data = measurement._data
    read = data.arcs if data.has_arcs() else data.lines
    files.update((path, read(path) or []) for path in data.measured_files())
    data.purge_files(files)
