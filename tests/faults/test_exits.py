"""PEs that die, exit or fork, and background work that fails with no waiter."""

import os
import re
import signal

import pytest
from processes import (
    PROGRAMS,
    SHMEM_IMPORTS,
    get_output_lines,
    get_process_state,
    make_launch_command,
    read_line,
    run_job,
    start_process,
    wait_until,
    write_program,
)

EXIT_STATEMENTS = {
    "killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "raises": "raise KeyError('the cause')",
    "exits": "sys.exit(0)",
}


@pytest.mark.parametrize("use_launcher", [False, True])
@pytest.mark.parametrize("exit_kind", EXIT_STATEMENTS)
def test_barrier_with_exited_peer_names_that_peer(tmp_path, exit_kind, use_launcher):
    source = f"""
        shmem.barrier_all()
        if shmem.my_pe() == 1:
            {EXIT_STATEMENTS[exit_kind]}
        try:
            shmem.barrier_all()
        except shmem.PeerError as error:
            print(str(error)[:4])
    """
    results = run_job(tmp_path, source, 3, use_launcher)
    assert "".join(result.stdout for result in results) == "PE 1\nPE 1\n"


def test_shmemrun_with_secondary_failures_reports_root_cause(tmp_path):
    [result] = run_job(tmp_path, PROGRAMS / "faults/secondary_failure.py", 3, use_launcher=True)
    assert result.returncode == 3
    assert "because PE 1 exited with status 3" in result.stderr


def test_shmemrun_ignores_secondary_failure_of_earlier_job(tmp_path):
    [result] = run_job(tmp_path, PROGRAMS / "faults/failure_in_second_job.py", 2, use_launcher=True)
    assert result.returncode == 4
    assert result.stderr.splitlines()[-1].endswith("because PE 0 exited with status 4")


@pytest.mark.parametrize("waiter", ["first", "second"])
def test_exit_with_unreported_stream_error_fails_and_flushes_files(tmp_path, waiter):
    source = f"""
        import atexit
        atexit.register(print, "an earlier handler ran")
        log = open({str(tmp_path / "log")!r}, "w")
        log.write("buffered")
        first, second = shmem.Stream(), shmem.Stream()
        shmem.host_call(time.sleep, 0.2, stream=first)
        shmem.host_call(lambda: 1 / 0, stream=first)
        {waiter}.wait_stream(first)
        time.sleep(0.4)
    """
    [result] = run_job(tmp_path, source)
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr
    assert result.stdout == "an earlier handler ran\n"
    assert (tmp_path / "log").read_text() == "buffered"


def test_exit_completes_streams_and_committed_rounds(tmp_path):
    source = """
        import atexit
        totals, rounds = np.zeros(1), np.zeros(3)
        atexit.register(lambda: print(totals, rounds))
        queue, stream = shmem.CommQueue(), shmem.Stream()
        shmem.host_call(time.sleep, 0.2 * shmem.my_pe(), stream=stream)
        shmem.allreduce(totals, np.array([shmem.my_pe() + 1.0]), stream=stream)
        handle = queue.allreduce(rounds, np.arange(1.0, 4), 1, repeat=3)
        handle.commit()
        handle.commit()
    """
    assert get_output_lines(run_job(tmp_path, source, 2)) == ["[3.] [2. 4. 0.]"] * 2


def test_exit_with_round_uncommitted_by_peer_fails(tmp_path):
    source = """
        queue = shmem.CommQueue()
        queue.allreduce(np.zeros(1), np.ones(1), 1, commit=shmem.my_pe() == 0)
    """
    first, second = run_job(tmp_path, source, 2)
    assert (first.returncode, second.returncode) == (1, 0)
    assert "PeerError: PE 1 finalized or exited" in first.stderr


def test_exit_of_failed_pe_does_not_wait_for_host_call(tmp_path):
    source = """
        stream, started = shmem.Stream(), threading.Event()
        shmem.host_call(lambda: (started.set(), time.sleep(20), print("outlived")), stream=stream)
        started.wait()
        raise KeyError("the cause")
    """
    [result] = run_job(tmp_path, source)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith("KeyError: 'the cause'\n")


def test_slow_exit_handler_is_no_deadlock(tmp_path):
    source = """
        import atexit
        stream = shmem.Stream()
        if shmem.my_pe() == 0:
            shmem.barrier_all(stream)
        team = shmem.Team.from_pes([0, 1])
        if shmem.my_pe() == 0:
            atexit.register(lambda: (time.sleep(0.8), shmem.barrier(team)))
        else:
            shmem.barrier(team)
            shmem.barrier_all()
    """
    assert get_output_lines(run_job(tmp_path, source, 2)) == []


def test_exit_with_waiting_daemon_thread_succeeds(tmp_path):
    assert (
        get_output_lines(
            run_job(tmp_path, PROGRAMS / "faults/daemon_thread_at_exit.py", 2, PYTHONMALLOC="debug")
        )
        == []
    )


def test_child_processes_do_not_affect_job(tmp_path):
    variables = {
        "PYTHONWARNINGS": "ignore::DeprecationWarning"
    }  # for fork in a multi-threaded process
    assert (
        get_output_lines(run_job(tmp_path, PROGRAMS / "faults/child_processes.py", 2, **variables))
        == ["0 7 1 7 7 [3 3 3 3]"] * 2
    )


def test_data_loader_workers_do_not_affect_job(tmp_path):
    pytest.importorskip("torch")
    source = """
        from torch.utils.data import DataLoader
        pe = shmem.my_pe()
        if __name__ == "__main__":
            total, values = np.zeros(1), shmem.array(np.arange(8.0) + pe)
            for batch in DataLoader(values, batch_size=4, num_workers=1):
                shmem.allreduce(total, batch.sum(0, keepdim=True).numpy())
                print(total)
            shmem.barrier_all()
    """
    assert get_output_lines(run_job(tmp_path, source, 2)) == ["[16.]", "[16.]", "[48.]", "[48.]"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_exit_of_multiprocessing_pe_raises_peer_error(tmp_path, method):
    lines = get_output_lines(
        run_job(tmp_path, PROGRAMS / "faults/multiprocessing_pes.py", arguments=[method])
    )
    assert lines[:3] == ["PE 1 failed with ZeroDivisionError:", "PE 1 finalized or exited", "[1]"]


def test_killed_job_leaves_no_shared_memory(tmp_path):
    source = """
        values = shmem.ones(1 << 20)
        [name] = {line.split()[5] for line in open("/proc/self/maps") if "shmem-heap" in line}
        print(os.getpid(), name, flush=True)
        while True:
            shmem.allreduce(values, values, "max")
    """
    command = make_launch_command(2, write_program(tmp_path, source, prelude=SHMEM_IMPORTS))
    with start_process(command) as launcher:
        pids, names = zip(*(read_line(launcher).split() for _ in range(2)), strict=True)
        launcher.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(get_process_state, pids)))
    assert not any(map(os.path.exists, names))


def test_init_failing_on_one_pe_fails_peers(tmp_path):
    assert get_output_lines(run_job(tmp_path, PROGRAMS / "faults/failed_setup.py", 2)) == [
        "PE 1 finalized or exited"
    ]


def test_slow_wait_prints_one_notice(tmp_path):
    source = """
        shmem.init()
        time.sleep(1.0 * shmem.my_pe())
        shmem.barrier_all()
    """
    first, second = run_job(tmp_path, source, 2, SHMEM_SLOW_WAIT_NOTICE="0.2")
    assert (first.returncode, second.returncode, second.stderr) == (0, 0, "")
    line = r"shmem: PE 0 has waited \S+ s in barrier\(\) at \S+program.py:7 for PE 1\n"
    assert re.fullmatch(line, first.stderr)


def test_bootstrap_with_killed_peer_reports_peer_not_missing_segment(tmp_path):
    last_line = run_job(tmp_path, PROGRAMS / "faults/killed_in_bootstrap.py", 2)[
        0
    ].stderr.splitlines()[-1]
    assert re.search(r"PeerError: PE 1 \(pid \d+\) died during the bootstrap", last_line)


def test_multiprocessing_pe_with_unreported_stream_error_exits_with_1(tmp_path):
    expected = ["fork 1", "forkserver 1", *["issued"] * 3, "spawn 1"]
    assert get_output_lines(run_job(tmp_path, PROGRAMS / "faults/unawaited_failure.py")) == expected
