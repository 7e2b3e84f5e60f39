"""The deadlock detector: its decision logic in one process, and its behavior with real PEs."""

import ctypes
import multiprocessing.pool
import queue
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hosts import run_source_on_hosts

import shmem
from shmem.abi.p2p import BACKLOG_PAGES, CREDIT_PAGES, MAX_EAGER_BYTES
from shmem.job.deadlock import DeadlockDetector, WaitState, find_blocked_pes
from shmem.job.job import get_active_job
from shmem.system.thread_states import mark_idle_thread

RUNNING = WaitState()
WAITS_FOR_ANY = WaitState(1, waits_for_any_pe=True)
# Longer than the deadlock detection latency.
DELAY_SECONDS = 1.3


def make_state(*needs, epoch=1, scan_count=0):
    return WaitState(epoch, scan_count, tuple(map(frozenset, needs)))


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([make_state([1]), make_state([0]), RUNNING], {0, 1}),
        ([make_state([1, 2]), make_state([0]), RUNNING], {0, 1}),
        ([make_state([1], [2]), make_state([0]), RUNNING], set()),
        ([make_state([1]), make_state([2]), RUNNING], set()),
        ([make_state([1]), make_state(), RUNNING], {0, 1}),
        ([make_state([1]), WAITS_FOR_ANY, RUNNING], set()),
        ([make_state([1]), WAITS_FOR_ANY, WAITS_FOR_ANY], {0, 1, 2}),
    ],
)
def test_find_blocked_pes_returns_closed_set(states, expected):
    assert find_blocked_pes(dict(enumerate(states))) == expected


def make_cycle(scan_count, **peer_fields):
    peer_fields.setdefault("scan_count", scan_count)
    return {0: make_state([1], scan_count=scan_count), 1: make_state([0], **peer_fields)}


def test_detector_reports_cycle_three_scans_after_second_reading():
    detector = DeadlockDetector(0)
    assert [detector.update(make_cycle(count)) for count in range(5)] == [set()] * 4 + [{0, 1}]


def test_detector_ignores_stale_or_changing_peer():
    stale, changing = DeadlockDetector(0), DeadlockDetector(0)
    for count in range(20):
        peer_is_stale = make_cycle(count) | {1: make_state([0], scan_count=7)}
        assert not stale.update(peer_is_stale)
        assert not changing.update(make_cycle(count, epoch=1 + count // 4))


def test_detector_takes_baseline_of_remote_pe_from_that_pe():
    requests = []
    detector = DeadlockDetector(0, {1}, lambda *request: requests.append(request))
    assert not any(detector.update(make_cycle(count)) for count in range(10))
    [(pe, generation)] = requests
    detector.set_baseline(pe, generation - 1, WaitState(1, 0))
    assert not detector.update(make_cycle(10))
    detector.set_baseline(pe, generation, WaitState(1, 20))
    assert not detector.update(make_cycle(22))
    assert detector.update(make_cycle(23)) == {0, 1}


@pytest.mark.pes(2)
@pytest.mark.parametrize("queue_type", [queue.Queue, queue.SimpleQueue])
def test_pe_blocked_in_queue_get_is_deadlock(queue_type):
    shmem.barrier_all()
    if shmem.my_pe() == 1:
        with pytest.raises(shmem.DeadlockError, match=f"PE 0 waits in Python code .* {__file__}"):
            shmem.barrier_all()
        return
    # The detector cannot see that this runtime thread will end the test.
    results, job = queue_type(), get_active_job()

    def put_after_failure():
        while not job.has_failed:
            time.sleep(0.01)
        results.put(None)

    thread = threading.Thread(target=put_after_failure)
    mark_idle_thread(thread)
    thread.start()
    results.get()
    thread.join()


@pytest.mark.pes(2)
@pytest.mark.parametrize("pool_type", [ThreadPoolExecutor, multiprocessing.pool.ThreadPool])
def test_idle_thread_pool_hides_no_deadlock(pool_type):
    with pool_type(2) as pool:
        assert list(pool.map(abs, [-1, -2])) == [1, 2]
        with pytest.raises(shmem.DeadlockError):
            shmem.recv(np.empty(1), 1 - shmem.my_pe())


@pytest.mark.pes(2)
def test_recv_from_any_pe_after_peers_left_raises_peer_error():
    if shmem.my_pe() == 0:
        with ThreadPoolExecutor(1) as pool, pytest.raises(shmem.PeerError, match="PE 1 finalized"):
            pool.submit(int).result()
            shmem.recv(np.empty(1), None)


@pytest.mark.pes(3)
def test_cycle_of_two_pes_is_deadlock_while_third_runs():
    flag = shmem.zeros(1, int)
    with pytest.raises(shmem.DeadlockError, match=r"(?s)PE 0 waits in barrier.*PE 1 waits in recv"):
        if shmem.my_pe() == 0:
            shmem.barrier_all()
        elif shmem.my_pe() == 1:
            shmem.recv(np.empty(1), 0)
        while not shmem.test(flag, "==", 1):
            time.sleep(0.01)


def wait_for_timer(event):
    threading.Timer(DELAY_SECONDS, event.set).start()
    event.wait()


def wait_for_pool_task(event):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, DELAY_SECONDS).result()


def wait_for_process_pool(event):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(time.sleep, [DELAY_SECONDS])


def wait_for_signal_handler(event):
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: event.set())
    signal.setitimer(signal.ITIMER_REAL, DELAY_SECONDS)
    event.wait()
    signal.signal(signal.SIGALRM, previous_handler)


def wait_for_native_thread(event):
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    microseconds = ctypes.c_void_p(int(DELAY_SECONDS * 1e6))
    assert libc.pthread_create(ctypes.byref(thread), None, libc.usleep, microseconds) == 0
    assert libc.pthread_join(thread, None) == 0


@pytest.mark.pes(6)
def test_pe_blocked_in_python_with_live_waker_is_no_deadlock():
    waits = [
        lambda event: None,
        wait_for_timer,
        wait_for_pool_task,
        wait_for_process_pool,
        wait_for_signal_handler,
        wait_for_native_thread,
    ]
    shmem.barrier_all()
    waits[shmem.my_pe()](threading.Event())
    assert shmem.allgather_object(shmem.my_pe()) == list(range(6))


@pytest.mark.pes(2)
def test_thread_without_native_id_yet_does_not_fail_job():
    class SlowlyStartingThread(threading.Thread):
        def _set_native_id(self):
            time.sleep(DELAY_SECONDS)
            super()._set_native_id()

    shmem.barrier_all()
    if shmem.my_pe() == 0:
        thread = SlowlyStartingThread()
        thread.start()
        thread.join()
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1]


@pytest.mark.pes(2)
def test_scan_without_free_descriptor_does_not_fail_job():
    shmem.barrier_all()
    limits, event = resource.getrlimit(resource.RLIMIT_NOFILE), threading.Event()
    if shmem.my_pe() == 0:
        thread = threading.Thread(target=lambda: (shmem.barrier_all(), event.set()))
        thread.start()
        time.sleep(0.3)
        # `poll` rejects more descriptors than the limit, and the peer monitor passes two.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            event.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        thread.join()
    else:
        time.sleep(DELAY_SECONDS)
        shmem.barrier_all()
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1]


@pytest.mark.pes(2)
def test_wait_of_delayed_thread_is_no_deadlock():
    request, reply, stream = shmem.new_signal(), shmem.new_signal(), shmem.Stream()
    shmem.signal_wait_until(request, "==", 0, stream=stream)
    stream.synchronize()
    shmem.barrier_all()
    if shmem.my_pe() == 0:
        previous_handler = signal.signal(signal.SIGALRM, lambda *_: time.sleep(DELAY_SECONDS + 0.3))
        signal.setitimer(signal.ITIMER_REAL, 0.6)
        shmem.host_call(time.sleep, 0.5, stream=stream)
        shmem.signal_wait_until(reply, "==", 1, stream=stream)
        shmem.signal_wait_until(request, "==", 1)
        for pe in range(2):
            shmem.signal_op(reply, 1, shmem.SIGNAL_SET, pe)
        stream.synchronize()
        signal.signal(signal.SIGALRM, previous_handler)
    else:
        time.sleep(0.8)
        shmem.signal_op(request, 1, shmem.SIGNAL_SET, 0)
        shmem.signal_wait_until(reply, "==", 1)
    assert shmem.signal_fetch(reply) == 1


@pytest.mark.pes(3)
def test_send_that_third_pe_unblocks_by_freeing_pages_is_no_deadlock():
    message, flag = np.ones(MAX_EAGER_BYTES // 16), shmem.zeros(1, int)
    backlog_count, message_count = 4 * BACKLOG_PAGES, 20 * CREDIT_PAGES
    team = shmem.Team.from_pes([0, 1]) if shmem.my_pe() < 2 else None
    if shmem.my_pe() == 0:
        requests = [shmem.isend(message, 2) for _ in range(backlog_count)]
        shmem.p(flag, 1, 2)
        for _ in range(message_count):
            shmem.send(message, 1)
        shmem.barrier(team)
        for request in requests:
            request.wait()
        return
    if shmem.my_pe() == 1:
        shmem.barrier(team)
    else:
        shmem.wait_until(flag, "==", 1)
        time.sleep(2 * DELAY_SECONDS)
        message_count = backlog_count
    target = np.zeros_like(message)
    for _ in range(message_count):
        shmem.recv(target, 0)
    assert (target == 1).all()


@pytest.mark.parametrize(
    "blocking_call", ["queue.Queue().get()", "shmem.recv(np.empty(1), 2)"], ids=["queue", "recv"]
)
def test_deadlock_across_hosts_is_reported_while_third_pe_runs(tmp_path, blocking_call):
    source = f"""
        import queue
        shmem.barrier_all()
        if pe == 0:
            {blocking_call}
        elif pe == 1:
            time.sleep(600)
        shmem.barrier_all()
    """
    result = run_source_on_hosts("host0:2,host1:1", tmp_path, source)
    assert result.returncode and "DeadlockError: each PE below waits" in result.stderr
