"""Mismatches, deadlocks, slow PEs, threads, and calls on a failed job."""

import contextlib
import os
import re
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
from collective_cases import get_tuning
from processes import wait_until_sleeping

import shmem

pytestmark = pytest.mark.pes(3)


def run_in_threads(*functions):
    """Run each of `functions` in a thread and return their results or errors."""
    results = [None] * len(functions)

    def run(index):
        try:
            results[index] = functions[index]()
        except shmem.ShmemError as error:
            results[index] = error

    threads = [threading.Thread(target=run, args=[index]) for index in range(len(functions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def make_mismatched_team():
    """Return a different team on each PE, so that a barrier on it deadlocks."""
    return [shmem.Team.from_pes([0, 1, 2]) for _ in range(3)][shmem.my_pe()]


def assert_failed_until_restarted(error_type):
    for call in (shmem.barrier_all, lambda: shmem.zeros(1), shmem.Stream, shmem.init):
        with pytest.raises(error_type):
            call()
    shmem.finalize()
    shmem.init()
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1, 2]


DIFFERENCES = {
    "call": (lambda t, s: shmem.scan(t, s), "scan(count={}"),
    "count": (lambda t, s: shmem.reduce_to(t, s[:1], 0), "count=1,"),
    "dtype": (lambda t, s: shmem.reduce_to(t.view("i8"), s.view("i8"), 0), "dtype=int64"),
    "operator": (lambda t, s: shmem.reduce_to(t, s, 0, "max"), "op=max"),
    "root": (lambda t, s: shmem.reduce_to(t, s, 1), "root=1"),
}


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_mismatched_collective_raises_and_writes_nothing(difference, size):
    mismatched_call, description = DIFFERENCES[difference]
    target, source = np.full(size, -1.0), np.ones(size)
    shmem.reduce_to(np.empty(size), source, 0)
    with pytest.raises(shmem.MismatchError) as raised:
        mismatched_call(target, source) if shmem.my_pe() == 2 else shmem.reduce_to(
            target, source, 0
        )
        if shmem.my_pe() and get_tuning().run_ahead_calls:  # a sender may learn of it later
            shmem.barrier_all()
    assert f"reduce_to(count={size}, dtype=float64, op=sum, root=0)" in str(raised.value)
    assert description.format(size) in str(raised.value).partition("PE 2 called")[2]
    assert (target == -1).all()
    assert_failed_until_restarted(shmem.MismatchError)


def test_mismatched_allocation_raises():
    with pytest.raises(shmem.MismatchError, match=r"allocate\(8 bytes.*allocate\(16 bytes"):
        shmem.zeros(1 + shmem.my_pe() // 2)


@pytest.mark.parametrize("replayed_before", [False, True])
def test_mismatched_replay_raises(replayed_before):
    values, graphs = np.ones(4), []
    for op in ("sum", "sum" if replayed_before else "max"):
        with shmem.capture() as graph:
            shmem.allreduce(values, values, op)
        if replayed_before:
            graph.replay()
        graphs.append(graph)
    with pytest.raises(shmem.MismatchError, match="different graphs"):
        graphs[shmem.my_pe() % 2].replay()


def test_deadlock_error_lists_each_call_and_line():
    team = make_mismatched_team()
    with pytest.raises(shmem.DeadlockError) as raised:
        shmem.barrier(team)
    location = re.escape(f"{__file__}:{raised.tb.tb_lineno}")
    assert re.findall(rf"PE (\d) waits in barrier\(\) at {location}", str(raised.value)) == [*"012"]
    assert_failed_until_restarted(shmem.DeadlockError)


def test_deadlock_of_different_wait_kinds_is_reported():
    flag = shmem.zeros(1, "int64")
    waits = (
        lambda: shmem.wait_until(flag, shmem.CMP_EQ, 1),
        lambda: shmem.recv(np.empty(1), 0),
        shmem.barrier_all,
    )
    with pytest.raises(shmem.DeadlockError, match=r"(?s)in wait_until.*in recv.*in barrier"):
        waits[shmem.my_pe()]()


def test_polling_calls_after_failure_raise_peer_error():
    flag = shmem.zeros(1, "int64")
    request, stream = shmem.irecv(np.empty(1), 0), shmem.Stream()
    polls = (stream.query, lambda: shmem.test(flag, shmem.CMP_EQ, 1), request.test)
    poll = polls[shmem.my_pe()]
    poll()
    shmem.barrier_all()
    if shmem.my_pe() == 0:
        with pytest.raises(ZeroDivisionError), stream:
            shmem.host_call(lambda: 1 / 0, stream=stream)
    with pytest.raises(shmem.PeerError, match="PE 0 failed with ZeroDivisionError"):
        while True:
            poll()


def test_deadlock_of_streams_is_reported():
    team, stream = make_mismatched_team(), shmem.Stream()
    with pytest.raises(shmem.DeadlockError, match="in the background"):
        shmem.barrier(team, stream)
        stream.synchronize()


def test_deadlock_of_joined_threads_is_reported():
    team = make_mismatched_team()
    assert isinstance(run_in_threads(lambda: shmem.barrier(team))[0], shmem.DeadlockError)


def test_deadlock_with_thread_blocked_on_future_is_reported():
    team, future = make_mismatched_team(), Future()
    waiter = threading.Thread(target=future.result)
    waiter.start()
    with pytest.raises(shmem.DeadlockError):
        shmem.barrier(team)
    future.set_result(None)
    waiter.join()


@pytest.mark.parametrize("where", ["thread", "stream"])
def test_wait_with_runnable_thread_or_stream_is_no_deadlock(where):
    team, ready = shmem.Team.from_pes([0, 1, 2]), threading.Event()
    if shmem.my_pe():
        shmem.barrier(team)
        shmem.barrier_all()
    elif where == "thread":
        delayed_calls = (
            lambda: (ready.wait(0.6), ready.set()),
            lambda: (ready.wait(), shmem.barrier(team)),
        )
        results = run_in_threads(shmem.barrier_all, *delayed_calls)
        assert not any(isinstance(result, Exception) for result in results)
    else:
        with shmem.Stream() as stream:
            shmem.host_call(time.sleep, 0.6, stream=stream)
            shmem.barrier(team, stream)
            shmem.barrier_all()


def test_barrier_with_late_peer_sleeps():
    shmem.barrier_all()
    pids = shmem.allgather_object(os.getpid())
    if shmem.my_pe() == 0:
        wait_until_sleeping(pids[1:])
    shmem.barrier_all()


def test_barrier_timeout_fails_job(monkeypatch):
    monkeypatch.setenv("SHMEM_TIMEOUT", "0.3")
    if shmem.my_pe() == 0:
        with pytest.raises(shmem.WaitTimeoutError, match=r"timeout of 0.3 s in barrier.* PEs 1, 2"):
            shmem.barrier_all()
    else:
        with pytest.raises(shmem.PeerError, match="PE 0 failed with WaitTimeoutError"):
            while True:
                shmem.TEAM_WORLD.n_pes()
                time.sleep(0.01)
    monkeypatch.undo()
    assert_failed_until_restarted(shmem.PeerError)


def test_collectives_of_threads_on_different_teams_are_independent():
    def run_reductions(team, offset):
        for iteration in range(20):
            with shmem.CommQueue(team), team.split_strided() as copy:
                values = np.arange(3000 * (iteration % 2) + 1) + offset + shmem.my_pe()
                expected = 3 * (values - shmem.my_pe()) + 3
                shmem.allreduce(values, values, team=copy)
            if not np.array_equal(values, expected):
                return False
        return True

    first, second = (shmem.Team.from_pes([0, 1, 2]) for _ in range(2))
    jobs = [lambda: run_reductions(first, 0), lambda: run_reductions(second, 1000)]
    assert run_in_threads(*(jobs[::-1] if shmem.my_pe() else jobs)) == [True, True]


def test_concurrent_collectives_on_one_team_raise():
    other = shmem.Team.from_pes([0, 1, 2])
    shmem.barrier_all()
    if shmem.my_pe():
        shmem.barrier(other)
        shmem.barrier_all()
        return

    def issue_barrier():
        try:
            shmem.barrier_all()
        except shmem.ShmemError:
            shmem.barrier(other)
            raise

    [error] = filter(None, run_in_threads(issue_barrier, issue_barrier))
    assert "another thread" in str(error)


def test_finalize_in_host_call_raises():
    stream = shmem.Stream()
    shmem.barrier_all()
    if shmem.my_pe() == 0:
        with pytest.raises(shmem.ShmemError, match="finalize was called by a step"):
            shmem.host_call(shmem.finalize, stream=stream)
            stream.synchronize()


def test_objects_of_finalized_job_raise():
    values, stream, team = shmem.ones(4), shmem.Stream(), shmem.Team.from_pes([0, 1, 2])
    queue = shmem.CommQueue()
    handle = queue.allreduce(values, values, 4)
    with shmem.capture() as graph:
        shmem.barrier(team)
    calls = [graph.replay, lambda: shmem.barrier(team), lambda: shmem.barrier_all(stream)]
    for call in calls * 2:
        call()
    for end in (shmem.finalize, shmem.init):
        end()
        for call in (*calls, handle.commit, handle.wait):
            with pytest.raises(shmem.ShmemError, match="finalized"):
                call()
    with contextlib.closing(queue), contextlib.closing(graph), team:
        with pytest.raises(ValueError):
            shmem.free(values)
        assert values.tolist() == [1] * 4
