"""A pytest plugin for PEs that shmemrun started: each PE runs the `multi_host` tests in place."""

import os

import pytest

import shmem
from shmem.internode import bootstrap
from shmem.job import lifecycle
from shmem.job.job import get_active_job
from shmem.launcher.pytest.hypothesis_examples import synchronize_hypothesis

N_PES = int(os.environ["WORLD_SIZE"])


def pytest_configure(config):
    config.addinivalue_line("markers", "pes")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("pes")
    if marker and marker.args:
        metafunc.fixturenames.append("shmem_pe_count")
        metafunc.parametrize("shmem_pe_count", marker.args, ids=lambda count: f"{count}pes")


def is_selected(item):
    multi_host, pes = item.get_closest_marker("multi_host"), item.get_closest_marker("pes")
    if not (multi_host and pes) or item.get_closest_marker("single_host"):
        return False
    count = getattr(item, "callspec", None) and item.callspec.params.get("shmem_pe_count")
    return N_PES in multi_host.args and (count or pes.args[0]) == N_PES


def pytest_collection_modifyitems(items):
    items[:] = filter(is_selected, items)
    if names := [item.nodeid for item in items if "tmp_path" in item.fixturenames]:
        raise pytest.UsageError(f"tmp_path differs between PEs; mark as single_host: {names}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    lifecycle.allow_implicit_start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in item.get_closest_marker("pes").kwargs.get("env", {}).items():
            patch.setenv(name, str(value))
        if settings := getattr(item.obj, "_hypothesis_internal_use_settings", None):
            synchronize_hypothesis(item.obj, settings.max_examples, patch)
        try:
            return (yield)
        except BaseException as error:
            if job := get_active_job():
                job.abort(error)
            raise
        finally:
            # Every PE must join every job, even if the test made no call on this PE.
            if not (get_active_job() or lifecycle._finalized_as):
                shmem.init()
            lifecycle.stop_job()
            for connection in bootstrap._connections:  # some tests count threads
                connection.wait_until_closed()
