"""Starting and ending a job: exit handlers, nested init calls, child processes and interrupts."""

import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest
from processes import PROGRAMS, get_output_lines, run_job

import shmem
from shmem.abi.state import process
from shmem.bootstrap.session import reserve_address
from shmem.job import job, lifecycle, peer_monitor, status
from shmem.job.job import get_active_job


@pytest.mark.parametrize("first_call", ["shmem.init()", "pass"])
def test_exit_handler_registered_before_init_can_communicate(tmp_path, first_call):
    source = f"""
        import atexit

        def print_total():
            total = np.zeros(1)
            with shmem.Stream() as stream:
                shmem.allreduce(total, np.full(1, 1.0 + shmem.my_pe()), stream=stream)
            print(total[0])

        atexit.register(print_total)
        {first_call}
    """
    assert get_output_lines(run_job(tmp_path, source, 2)) == ["3.0", "3.0"]


def test_job_started_in_exit_handler_is_finalized(tmp_path):
    assert get_output_lines(
        run_job(tmp_path, PROGRAMS / "lifecycle/init_in_exit_handler.py", 2)
    ) == ["PE 1 finalized or exited"]


def test_exit_handler_can_end_wait_of_pending_stream(tmp_path):
    source = """
        import atexit
        atexit.register(lambda: shmem.signal_op(flag, 1, shmem.SIGNAL_SET, 1 - shmem.my_pe()))
        flag, stream = shmem.new_signal(), shmem.Stream()
        shmem.signal_wait_until(flag, "==", 1, stream=stream)
        shmem.host_call(print, "signaled", stream=stream)
    """
    assert get_output_lines(run_job(tmp_path, source, 2)) == ["signaled"] * 2


def test_exit_of_parent_pe_ends_wait_of_child_pe(tmp_path):
    assert get_output_lines(run_job(tmp_path, PROGRAMS / "lifecycle/child_as_pe.py")) == [
        "PE 0 finalized or exited"
    ]


def test_exit_handler_without_python_frame_is_no_deadlock(tmp_path):
    source = """
        import atexit
        atexit.register(shmem.barrier_all)
        if shmem.my_pe() == 0:
            atexit.register(time.sleep, 1.5)
    """
    assert get_output_lines(run_job(tmp_path, source, 2)) == []


@pytest.mark.pes(2)
@pytest.mark.parametrize("start_job", [shmem.init, shmem.init_thread, shmem.barrier_all])
def test_finalize_of_nested_init_keeps_job(start_job):
    start_job()
    values, stream = shmem.full(1, 1.0 + shmem.my_pe()), shmem.Stream()
    for init in (shmem.init, shmem.init_thread):
        init()
    shmem.host_call(time.sleep, 0.05, stream=stream)
    shmem.allreduce(values, values, stream=stream)
    shmem.finalize()
    assert values[0] == 3
    shmem.finalize()
    shmem.allreduce(values, values)
    assert values[0] == 6
    shmem.finalize()
    with pytest.raises(shmem.ShmemError, match="finalized"):
        shmem.barrier_all()


@pytest.mark.pes(1)
def test_finalize_of_nested_init_returns_while_stream_depends_on_caller():
    stream, event = shmem.Stream(), threading.Event()
    shmem.host_call(event.wait, stream=stream)
    shmem.init()
    shmem.finalize()
    assert not stream.query()
    event.set()
    stream.synchronize()


@pytest.mark.pes(2)
def test_finalize_of_nested_init_ends_failed_job():
    shmem.init()
    shmem.init()
    with pytest.raises(shmem.MismatchError):
        shmem.zeros(1 + shmem.my_pe())
    shmem.finalize()
    shmem.init()
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1]
    shmem.finalize()
    assert get_active_job() is None


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("mode", ["init", "no-init"])
def test_my_pe_in_pool_worker_returns_rank_of_parent(tmp_path, method, mode):
    assert get_output_lines(
        run_job(
            tmp_path,
            PROGRAMS / "lifecycle/pool_worker_rank.py",
            2,
            use_launcher=True,
            arguments=[method, mode],
        )
    ) == [
        "(0, 2) (0, 2)",
        "(1, 2) (1, 2)",
    ]


def test_spawned_child_of_explicit_init_has_rank_but_no_job(tmp_path):
    assert get_output_lines(run_job(tmp_path, PROGRAMS / "lifecycle/spawned_child_rank.py", 2)) == [
        "0 2",
        "1 2",
    ]


def raise_timeout(number, frame):
    raise TimeoutError


def send_first_message():
    shmem.isend(np.ones(1), 0).wait()
    shmem.recv(np.empty(1), 0)


@pytest.mark.pes(1)
@pytest.mark.parametrize(
    ("call", "handler"),
    [
        (shmem.init, raise_timeout),
        (shmem.init, lambda *_: shmem.my_pe()),
        (shmem.finalize, raise_timeout),
        (shmem.finalize, lambda *_: shmem.finalize()),
        (send_first_message, raise_timeout),
    ],
)
def test_job_survives_signal_handler_at_any_step(call, handler):
    modules = {module.__name__ for module in (lifecycle, job, status, peer_monitor, threading)}
    previous_handler = signal.signal(signal.SIGUSR1, handler)

    def send_signal(frame, event, _):
        nonlocal remaining_steps
        if event == "call" and frame.f_globals.get("__name__") in modules:
            remaining_steps -= 1
            if remaining_steps == 0:
                signal.raise_signal(signal.SIGUSR1)

    for step_count in itertools.count(1):
        remaining_steps = step_count
        if call is not shmem.init:
            shmem.init()
        sys.setprofile(send_signal)
        try:
            call()
        except TimeoutError:
            pass
        finally:
            sys.setprofile(None)
        lifecycle.stop_job()
        assert (get_active_job(), process.fast_path_blockers) == (None, 1)
        assert threading.active_count() == 1
        assert signal.getsignal(signal.SIGUSR1) is handler
        if remaining_steps > 0:
            break
    signal.signal(signal.SIGUSR1, previous_handler)
    assert step_count > 5


@pytest.mark.pes(2)
@pytest.mark.parametrize("call", [shmem.barrier_all, lambda: shmem.recv(np.empty(1), 1)])
@pytest.mark.parametrize("delay", [0.01, 0.1])
def test_abort_and_stop_from_other_thread_end_blocked_call(call, delay):
    values = np.full(1, 1.0 + shmem.my_pe())
    shmem.sendrecv(np.empty(1), values, shmem.my_pe(), shmem.my_pe())
    shmem.barrier_all()
    active_job = get_active_job()

    def abort_job():
        time.sleep(delay)
        active_job.abort(RuntimeError("aborted"))
        lifecycle.stop_job()

    if shmem.my_pe() == 0:
        thread = threading.Thread(target=abort_job)
        thread.start()
        with pytest.raises(shmem.PeerError, match="PE 0 failed with RuntimeError: aborted"):
            call()
        thread.join()
    else:
        while not active_job.has_failed:
            time.sleep(0.01)
        lifecycle.stop_job()
    shmem.init()
    shmem.allreduce(values, values)
    assert values[0] == 3


@pytest.mark.pes(2)
def test_mismatch_error_subclass_in_host_step_fails_job():
    class ShapeMismatchError(shmem.MismatchError):
        pass

    def check_shapes():
        if shmem.my_pe() == 0:
            raise ShapeMismatchError("shapes differ")

    with shmem.capture() as graph:
        shmem.host_call(check_shapes)
        shmem.barrier_all()
    with pytest.raises(shmem.MismatchError, match="shapes differ"):
        graph.replay()
    with pytest.raises(shmem.MismatchError, match="shapes differ"):
        shmem.barrier_all()


def test_job_is_hidden_from_other_threads_until_its_transport_has_started(tmp_path):
    source = """
        from shmem.job.job import get_active_job
        from shmem.job.transport import Transport

        start = Transport.start
        Transport.start = lambda self, job: (print(get_active_job()), start(self, job))
        shmem.init()
    """
    assert get_output_lines(run_job(tmp_path, source, 1)) == ["None"]


def test_job_of_child_forked_while_profiling_starts_without_profiler(tmp_path):
    source = """
        import os, warnings
        from shmem.abi.state import process

        warnings.simplefilter("ignore", DeprecationWarning)  # for a fork with threads
        with shmem.profile():
            if pid := os.fork():
                os.waitpid(pid, 0)
            else:
                shmem.init(0, 1)
                print(process.profiler, process.fast_path_blockers, flush=True)
                os._exit(0)
    """
    assert get_output_lines(run_job(tmp_path, source, 1)) == ["0 0"]


def test_exit_does_not_wait_for_daemon_thread_in_init(tmp_path):
    source = f"""
        arguments = 0, 2, "{reserve_address()}"
        threading.Thread(target=shmem.init, args=arguments, daemon=True).start()
        while not any(thread.name == "shmem-coordinator" for thread in threading.enumerate()):
            time.sleep(0.01)
        print("exiting")
    """
    results = run_job(tmp_path, source, SHMEM_BOOTSTRAP_TIMEOUT="1000")
    assert get_output_lines(results) == ["exiting"]


def test_child_forked_by_thread_does_not_defer_signals(tmp_path):
    assert get_output_lines(run_job(tmp_path, PROGRAMS / "lifecycle/fork_in_deferral.py")) == [
        "handled in child"
    ]
