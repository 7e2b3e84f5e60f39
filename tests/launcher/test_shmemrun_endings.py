"""Termination of a job under shmemrun: no process may outlive it."""

import os
import signal

import pytest
from processes import (
    SHMEMRUN,
    TIMEOUT,
    get_process_state,
    read_line,
    run_shmemrun,
    start_process,
    wait_until,
    write_program,
)

# Each PE has a direct child, and an orphan in a new session that ignores SIGTERM.
PROCESS_TREE = """
    import subprocess
    child = subprocess.Popen(["sleep", "100"])
    orphan = subprocess.check_output(
        ["sh", "-c", "trap '' TERM INT; sleep 100 >/dev/null & echo $!"], start_new_session=True
    )
    print(os.getppid(), os.getpid(), child.pid, int(orphan))
    time.sleep(float(sys.argv[1]))
"""


def read_pids(job, n_pes):
    return [[int(pid) for pid in read_line(job).split()] for _ in range(n_pes)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_shmemrun_on_signal_leaves_no_process(tmp_path, number):
    program = write_program(tmp_path, PROCESS_TREE)
    with start_process([*SHMEMRUN, "-n", 2, program, 100]) as job:
        pids = [pid for pids_of_pe in read_pids(job, 2) for pid in pids_of_pe]
        assert all(map(get_process_state, pids))
        os.killpg(job.pid, number)
        if number == signal.SIGKILL:
            wait_until(lambda: not any(map(get_process_state, pids)))
        else:
            assert job.wait(TIMEOUT) == 128 + number
            assert not any(map(get_process_state, pids))


def test_shmemrun_on_success_leaves_no_process(tmp_path):
    result = run_shmemrun("-n", 2, write_program(tmp_path, PROCESS_TREE), 0)
    assert (result.returncode, result.stderr) == (0, "")
    assert [get_process_state(pid) for pid in result.stdout.split()] == [None] * 8


def test_shmemrun_with_killed_reaper_ends_job():
    with start_process(
        [*SHMEMRUN, "-n", 2, "sh", "-c", "sleep 100 & echo $PPID $$ $!; wait"]
    ) as job:
        first, second = read_pids(job, 2)
        os.kill(first[0], signal.SIGKILL)
        assert job.wait(TIMEOUT) == 137
        wait_until(lambda: not any(map(get_process_state, first + second)))


def test_shmemrun_with_blocked_stdout_exits_on_sigterm():
    with start_process([*SHMEMRUN, "-n", 1, "sh", "-c", "echo $$; exec yes"]) as job:
        pid = read_line(job)
        job.terminate()
        assert job.wait(TIMEOUT) == 143
        assert get_process_state(pid) is None


def test_shmemrun_forwards_stop_and_user_signals(tmp_path):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("checkpoint")))
        print(os.getpid())
        time.sleep(100)
    """
    with start_process([*SHMEMRUN, "-n", 1, write_program(tmp_path, source)]) as job:
        pid = read_line(job)
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda: get_process_state(pid) == get_process_state(job.pid) == "T")
        job.send_signal(signal.SIGCONT)
        job.send_signal(signal.SIGUSR1)
        assert read_line(job) == "checkpoint"
        assert job.wait(TIMEOUT) == 0


def test_shmemrun_on_failure_kills_pes_that_ignore_sigterm():
    ignoring_sigterm = "trap '' TERM; echo $$; exec sleep 100"
    failing = "echo out of cheese >&2; exit 7"
    result = run_shmemrun("-n", 1, "sh", "-c", ignoring_sigterm, ":", "-n", 1, "sh", "-c", failing)
    assert result.returncode == 7
    assert "PE 1 exited with status 7" in result.stderr
    assert result.stderr.endswith("\nout of cheese\n")
    assert get_process_state(result.stdout.strip()) is None


def test_shmemrun_on_timeout_prints_grouped_stacks(tmp_path):
    source = """
        def sleeping():
            time.sleep(100)
        def stopped():
            signal.raise_signal(signal.SIGSTOP)
        (stopped if os.environ["RANK"] == "1" else sleeping)()
    """
    result = run_shmemrun("-n", 3, "--timeout", 1.5, write_program(tmp_path, source))
    assert result.returncode == 124
    lines = result.stderr.splitlines()
    assert len(lines) == 11
    assert (lines[0], lines[4]) == ("PEs 0, 2 (most recent call last):", "    time.sleep(100)")
    assert lines[5].startswith("PE 1 ") and lines[8].endswith("in stopped")
    assert "timed out after 1.5 s; PEs still running: 0, 1, 2" in lines[-1]


@pytest.mark.parametrize(
    "failure, status, stderr_tail",
    [
        ("raise KeyError('the cause')", 1, "KeyError: 'the cause'"),
        ("sys.exit(3)", 3, "PE 1 exited with status 3"),
        ("signal.raise_signal(signal.SIGKILL)", 137, "PE 1 was killed by SIGKILL"),
        ("sys.exit(0)", 1, "PeerError"),
    ],
)
def test_shmemrun_reports_root_cause_of_pe_that_exits_last(tmp_path, failure, status, stderr_tail):
    source = f"""
        import atexit
        if os.environ["RANK"] == "1":
            atexit.register(time.sleep, 0.7)
        import shmem
        shmem.barrier_all()
        if shmem.my_pe() == 1:
            {failure}
        shmem.barrier_all()
    """
    result = run_shmemrun("-n", 2, write_program(tmp_path, source))
    assert result.returncode == status
    assert "PeerError" in result.stderr
    assert stderr_tail in result.stderr.splitlines()[-1]


def test_pe_exiting_before_init_fails_peers_immediately(tmp_path):
    program = write_program(tmp_path, "import shmem; shmem.init()")
    result = run_shmemrun("-n", 1, program, ":", "-n", 1, "true")
    assert result.returncode == 1
    assert "PE 1 exited with status 0" in result.stderr.splitlines()[-1]
