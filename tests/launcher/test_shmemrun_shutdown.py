"""The shutdown timeout, resource trackers and descriptor limits."""

import os
import resource
import signal
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path

import pytest
from processes import SHMEMRUN, TIMEOUT, read_line, run_shmemrun, start_process, write_program

from shmem import WaitTimeoutError
from shmem.launcher import run

SLOW_HANDLER = """
    def save_checkpoint(*_):
        print("saving")
        time.sleep(float(sys.argv[1]))
        sys.exit(print("saved"))
    signal.signal(signal.SIGTERM, save_checkpoint)
    print("ready")
    time.sleep(100)
"""
# The child keeps the tracker's pipe open until it gets SIGKILL.
SHARED_MEMORY_OWNER = """
    from multiprocessing import shared_memory
    memory = shared_memory.SharedMemory(create=True, size=4096)
    if sys.argv[1:] == ["fork"] and os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(memory.name)
    elif not sys.argv[1:]:
        print(memory.name)
    time.sleep(100)
"""


def assert_unlinked(name):
    segment = Path("/dev/shm", name)
    assert name
    if segment.exists():
        segment.unlink()
        pytest.fail(f"{segment} was not unlinked")


def test_sigterm_slow_handler_under_wrapper_completes(tmp_path):
    command = [sys.executable, write_program(tmp_path, SLOW_HANDLER), 3.2]
    with start_process([*SHMEMRUN, "-n", 1, "sh", "-c", '"$@"; exit', "sh", *command]) as job:
        assert read_line(job) == "ready"
        job.terminate()
        assert job.communicate(timeout=TIMEOUT)[0] == "saving\nsaved\n"
        assert job.returncode == 143


@pytest.mark.parametrize("timeout, has_second_signal", [(0.3, False), ("inf", True)])
def test_sigterm_timeout_or_second_signal_kills(tmp_path, timeout, has_second_signal):
    program = write_program(tmp_path, SLOW_HANDLER)
    with start_process([*SHMEMRUN, "-n", 1, "--shutdown-timeout", timeout, program, 20]) as job:
        assert read_line(job) == "ready"
        job.terminate()
        if has_second_signal:
            assert read_line(job) == "saving"
            job.terminate()
        assert "saved" not in job.communicate(timeout=TIMEOUT)[0]
        assert job.returncode == 143


@pytest.mark.parametrize("number, arguments", [(signal.SIGHUP, []), (signal.SIGTERM, ["fork"])])
def test_signal_resource_tracker_unlinks_segment(tmp_path, number, arguments):
    program = write_program(tmp_path, SHARED_MEMORY_OWNER)
    with start_process([*SHMEMRUN, "-n", 1, program, *arguments]) as job:
        name = read_line(job)
        job.send_signal(number)
        assert job.wait(TIMEOUT) == 128 + number
    assert_unlinked(name)


def test_run_timeout_resource_tracker_unlinks_segment():
    name = f"shmem-test-{os.urandom(8).hex()}"

    def create_segment():
        memory = shared_memory.SharedMemory(name, create=True, size=4096)
        time.sleep(100)
        memory.close()

    with pytest.raises(WaitTimeoutError):
        run(create_segment, 1, timeout=2)
    assert_unlinked(name)


def test_shmemrun_low_soft_descriptor_limit_starts_all_pes():
    def lower_limit():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, hard))

    source = "import shmem; print('started')"
    result = run_shmemrun("-n", 12, sys.executable, "-c", source, preexec_fn=lower_limit)
    assert (result.returncode, result.stdout) == (0, "started\n" * 12), result.stderr
