"""shmem.launcher.run."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from jupyter_client.manager import start_new_kernel
from processes import (
    TIMEOUT,
    get_process_state,
    read_line,
    start_process,
    wait_until,
    write_program,
)

import shmem
from shmem.launcher import run
from shmem.system.errors import PeerError, ShmemError, WaitTimeoutError


def get_rank():
    return int(os.environ["RANK"])


def test_run_closure_returns_results_and_forwards_output(capsys):
    base = 10

    def compute_result(factor, padding):
        print("é from", get_rank())
        return (base + get_rank()) * factor, padding, os.getpid()

    padding = bytes(range(256)) * 20_000
    results = run(compute_result, 3, args=(2, padding), timeout=TIMEOUT)
    assert [result[:2] for result in results] == [(20, padding), (22, padding), (24, padding)]
    assert not any(get_process_state(result[2]) for result in results)
    assert sorted(capsys.readouterr().out.splitlines()) == [f"é from {pe}" for pe in range(3)]


def test_run_returning_heap_arrays_succeeds():
    def gather_ranks():
        ranks = shmem.zeros(shmem.n_pes(), "int64")
        shmem.allgather(ranks, shmem.full(1, shmem.my_pe() + 5, "int64"))
        return ranks

    assert [result.tolist() for result in run(gather_ranks, 2, timeout=TIMEOUT)] == [[5, 6]] * 2


def test_run_failure_raises_root_cause_with_remote_traceback():
    def fail_on_pe_1():
        shmem.barrier_all()
        if shmem.my_pe() == 1:
            raise KeyError("the cause")
        shmem.barrier_all()

    with pytest.raises(KeyError, match="the cause") as raised:
        run(fail_on_pe_1, 2, timeout=TIMEOUT)
    remote = str(raised.value.__cause__)
    assert "on PE 1" in remote and 'raise KeyError("the cause")' in remote


@pytest.mark.parametrize("joined", [False, True])
def test_run_with_early_return_of_awaited_pe_raises(joined):
    def return_early():
        if joined:
            shmem.barrier_all()
        if get_rank() == 0:
            shmem.barrier_all()

    with pytest.raises(PeerError, match="PE 1"):
        run(return_early, 2, timeout=TIMEOUT)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_unpicklable_error():
    raise NeedsTwo(1, 2)


@pytest.mark.parametrize(
    "function, error, message",
    [
        (lambda: os._exit(0), PeerError, "PE 0 exited with status 0 before it returned"),
        (lambda: signal.raise_signal(signal.SIGKILL), PeerError, "killed by SIGKILL"),
        (lambda: sys.exit(3), ShmemError, "PE 0 raised SystemExit: 3"),
        (raise_unpicklable_error, ShmemError, "NeedsTwo: 1 and 2"),
        (threading.Lock, TypeError, "cannot pickle"),
    ],
)
def test_run_with_abnormal_exit_raises(function, error, message):
    with pytest.raises(error, match=message):
        run(function, 1, timeout=TIMEOUT)


def test_run_timeout_shows_stacks():
    with pytest.raises(WaitTimeoutError, match=r"PEs 0, 1 .*:\n  File .* in <lambda>\n"):
        run(lambda: time.sleep(100), 2, timeout=2)


@pytest.mark.parametrize(
    "arguments, error",
    [
        ((None, 2), TypeError),
        ((int, 2.0), TypeError),
        ((int, 0), ValueError),
        ((int, 10**6), ValueError),
        ((int, 1, (), -1), ValueError),
        ((id, 1, [threading.Lock()]), TypeError),
    ],
)
def test_run_with_invalid_arguments_raises(arguments, error):
    with pytest.raises(error):
        run(*arguments)


def test_run_leaks_no_descriptor_or_thread():
    run(int, 1, timeout=TIMEOUT)
    before = os.listdir("/proc/self/fd"), threading.active_count()
    run(int, 2, timeout=TIMEOUT)
    assert (os.listdir("/proc/self/fd"), threading.active_count()) == before


def test_run_without_main_guard_works_in_script_and_raises_on_import(tmp_path):
    source = """
        from shmem.launcher import run
        class Answer(int): pass
        def work():
            return Answer(os.environ["RANK"])
        answers = run(work, 2)
        print(answers, type(answers[0]) is Answer)
    """
    program = write_program(tmp_path, source)
    options = {"cwd": tmp_path, "text": True, "capture_output": True, "timeout": TIMEOUT}
    script = subprocess.run([sys.executable, program], **options)
    assert (script.stdout, script.stderr) == ("[0, 1] True\n", "")
    imported = subprocess.run([sys.executable, "-c", "import program"], **options)
    assert "move the call out of that module's top level" in imported.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_run_with_terminated_caller_ends_pes(tmp_path, number):
    source = """
        from shmem.launcher import run
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run(lambda: print(os.getpid()) or time.sleep(100), 2)
    """
    with start_process([sys.executable, write_program(tmp_path, source)]) as caller:
        pids = [read_line(caller), read_line(caller)]
        caller.send_signal(number)
        assert caller.wait(TIMEOUT) == -number
        wait_until(lambda: not any(map(get_process_state, pids)))


def test_run_in_jupyter_kernel_succeeds(tmp_path, monkeypatch):
    for variable in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=TIMEOUT, cwd=str(tmp_path))
    printed = []
    try:
        for element in (
            "import shmem\nfrom shmem.launcher import run\nscale = 3",
            "def work():\n  shmem.barrier_all()\n  print('hi')\n  return scale * shmem.my_pe()",
            "print(run(work, 2))",
        ):
            reply = client.execute_interactive(
                element,
                timeout=TIMEOUT,
                output_hook=lambda message: printed.append(message["content"].get("text", "")),
            )
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "".join(printed) == "hi\nhi\n[0, 3]\n"


def test_run_with_large_argument_forwards_output_of_starting_pe(tmp_path, monkeypatch, capsys):
    nbytes = 1 << 20  # exceeds the buffers of a pipe and of a socket
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif sys.argv == ['-c']:\n    print('x' * {nbytes})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run(len, 1, [bytes(nbytes)], timeout=TIMEOUT) == [nbytes]
    assert capsys.readouterr().out == "x" * nbytes + "\n"
