"""Compiling and loading under unusual settings, interrupts and interpreter states."""

import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
from processes import PROGRAMS, check_command

import shmem
from shmem.abi import object_layouts
from shmem.jit import loader
from shmem.jit.library import Library, get_core
from shmem.native import numba_settings


@pytest.mark.parametrize(
    "variables",
    [
        {"NUMBA_DISABLE_JIT": "1", "NUMBA_BOUNDSCHECK": "0", "NUMBA_DEBUG_JIT": "1"},
        {"PYTHON_LAZY_IMPORTS": "all"},
    ],
)
def test_compiler_with_environment_variables_generates_default_code(tmp_path, variables):
    command = [sys.executable, PROGRAMS / "compile_kernel_and_library.py"]
    expected = check_command(command).stdout
    assert expected == "[0, 7, 0, 0, 0, 0, 0, 0]\n"
    # The large libraries are copied, to save time. The small one and the kernel are compiled.
    directory = tmp_path / loader._get_cache_directory().name
    directory.mkdir(0o700)
    for path in loader._get_cache_directory().glob("*.o"):
        if not path.stem.startswith(("environment_test", "kernel_")):
            shutil.copy(path, directory)
    environment = os.environ | variables | {"SHMEM_CACHE_DIR": str(tmp_path)}
    assert check_command(command, env=environment).stdout == expected
    assert (directory / "environment_test.o").exists()


def test_settings_suffix_code_generation_setting_changed_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suffixes = [numba_settings.get_settings_suffix()]
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert numba_settings.get_settings_suffix() == suffixes[0]
    for name, value in (("NUMBA_OPT", "0"), ("NUMBA_OPT", "1"), ("NUMBA_CPU_NAME", "generic")):
        monkeypatch.setenv(name, value)
        suffixes.append(numba_settings.get_settings_suffix())
    (tmp_path / ".numba_config.yaml").write_text("loop_vectorize: 0")
    assert len({*suffixes, numba_settings.get_settings_suffix()}) == 5


def assert_interrupted(trigger_event, trigger_function, action):
    def send_interrupt(frame, event, argument):
        if (event, frame.f_code.co_qualname) == (trigger_event, trigger_function):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(send_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            action()
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous_handler)


def test_library_interrupted_while_linking_loads_again():
    def load_library():
        return Library("environment_test", ["thread_pool"], ["stop_pool"])

    load_library()
    assert_interrupted("return", "JITLibraryBuilder.link", load_library)
    assert load_library().address("stop_pool")


@pytest.mark.pes(1)
def test_kernel_interrupted_while_compiling_compiles_again():
    @shmem.kernel(elementwise=True)
    def add_two(x):
        return x + 2

    assert_interrupted("call", "BaseLower.lower", lambda: add_two(np.ones(1)))
    assert add_two(np.ones(1)).tolist() == [3]


@pytest.mark.pes(1)
def test_thread_pool_interrupted_while_starting_ends_with_job(monkeypatch):
    from shmem.compute.thread_pool import get_pool_address
    from shmem.job.lifecycle import get_current_job

    monkeypatch.setattr(get_current_job(), "own_cores", 3)
    assert_interrupted("return", "Thread.start", lambda: get_pool_address(get_current_job()))
    shmem.finalize()
    assert "shmem-blocks" not in [thread.name for thread in threading.enumerate()]


# A subinterpreter disables `PyGILState_Check` for good. A distinct `env` gets separate processes.
@pytest.mark.pes(1, env={"USES_SUBINTERPRETER": "1"})
def test_large_put_in_graph_after_subinterpreter_succeeds():
    from concurrent import interpreters

    interpreters.create().close()
    target, source = shmem.zeros(1 << 17), np.arange(float(1 << 17))
    with shmem.capture() as graph:
        shmem.put(target, source, 0)
    graph.replay()
    np.testing.assert_array_equal(target, source)


def test_core_with_unexpected_object_layout_raises(monkeypatch):
    monkeypatch.setattr(object_layouts, "OBJECT_HEADER", object_layouts.OBJECT_HEADER - 8)
    with pytest.raises(shmem.ShmemError, match=r"memory layout of PyObject.*PyArrayObject"):
        get_core.__wrapped__()
