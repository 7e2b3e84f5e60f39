"""Blocking calls and messages against the pending work of streams."""

import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import shmem
from shmem import kernels
from shmem.scheduling import backpressure, stream_queue, task_queue
from shmem.scheduling.pending import has_pending_work

pytestmark = pytest.mark.multi_host(2)

LARGE_COUNT = 20_000  # a send of this many float64 waits for its receive


def make_delayed_stream():
    stream = shmem.Stream()
    shmem.host_call(time.sleep, 0.03, stream=stream)
    return stream


@contextmanager
def block_stream():
    """Yield a stream that is blocked until the context exits, and assert that it stayed so."""
    stream, release = shmem.Stream(), threading.Event()
    shmem.host_call(release.wait, 20, stream=stream)
    started = stream.record_event()
    try:
        yield stream
        assert not started.query()
    finally:
        release.set()
    stream.synchronize()


@shmem.kernel(writes=("target",))
def copy_first(block, n_blocks, target, source):
    if block == 0:
        target[0] = source[0]


def copy_by_message(target, source):
    request = shmem.isend(source, shmem.my_pe())
    shmem.recv(target, shmem.my_pe())
    request.wait()


def copy_by_request(target, source):
    request = shmem.irecv(target, shmem.my_pe())
    shmem.send(source, shmem.my_pe())
    request.wait()


COPIES = {
    "copy": shmem.copy,
    "elementwise": lambda target, source: kernels.add(source, 0.0, out=target),
    "kernel": copy_first,
    "host_call": lambda target, source: shmem.host_call(np.copyto, target, source),
    "allreduce": shmem.allreduce,
    "alltoallv": lambda target, source: shmem.alltoallv(target, source, [1]),
    "put": lambda target, source: shmem.put(target, source, 0),
    "get": lambda target, source: shmem.get(target, source, 0),
    "iput": lambda target, source: shmem.iput(target, source, 0),
    "p_and_g": lambda target, source: shmem.p(target, shmem.g(source, 0), 0),
    "sendrecv": lambda target, source: shmem.sendrecv(target, source, 0, 0),
    "isend": copy_by_message,
    "irecv": copy_by_request,
    "object": lambda target, source: shmem.copy(target, shmem.allgather_object(source)[0]),
}


@pytest.mark.pes(1)
@pytest.mark.parametrize("name", COPIES)
def test_blocking_call_with_pending_access_waits(name):
    source, target, saved = shmem.zeros(1), shmem.zeros(1), np.zeros(1)
    for _ in range(3):  # fills the caches
        COPIES[name](target, source)
    shmem.copy(source, np.full(1, 3.0), stream=make_delayed_stream())
    COPIES[name](target, source)
    assert target == 3

    stream = make_delayed_stream()
    shmem.copy(saved, target, stream=stream)
    source[:] = 4
    COPIES[name](target, source)
    stream.synchronize()
    assert (saved, target) == (3, 4)
    assert not has_pending_work()


@pytest.mark.pes(1)
def test_blocking_call_on_second_mapping_of_a_file_waits(tmp_path):
    first = np.memmap(tmp_path / "data", float, "w+", shape=4)
    second, result = np.memmap(tmp_path / "data", float, "r"), np.zeros(4)
    shmem.copy(first, np.ones(4), stream=make_delayed_stream())
    shmem.copy(result, second)
    assert result.all()


@pytest.mark.pes(2)
def test_kernel_after_cached_collective_with_late_peer_waits():
    stream, total, ones = shmem.Stream(), np.zeros(1), np.ones(1)
    for factor in (1, 2, 3):
        ones[:] = factor
        time.sleep(0.03 * shmem.my_pe())
        shmem.allreduce(total, ones, stream=stream)
        assert kernels.add(total, total) == 4 * factor


@pytest.mark.pes(1)
def test_blocking_call_without_conflict_does_not_wait():
    matrix, source, word = np.zeros((4, 2)), np.ones(4), shmem.zeros(1, "int64")
    with block_stream() as stream:
        shmem.copy(matrix[:, 0], source, stream=stream)
        shmem.copy(word, np.full(1, 9), stream=stream)
        shmem.copy(matrix[:, 1], source)
        shmem.atomic_add(word, 2, 0)
        shmem.wait_until(word, shmem.CMP_EQ, 2)
        assert matrix.tolist() == [[0, 1]] * 4
    assert word == 9


@pytest.mark.pes(1)
def test_put_that_ends_a_pending_wait_does_not_wait():
    flag, data, result = shmem.zeros(1, "int64"), shmem.zeros(2), np.zeros(2)
    with shmem.Stream() as stream:
        shmem.wait_until(flag, shmem.CMP_EQ, 1, stream=stream)
        shmem.copy(result, data, stream=stream)
        kernels.fill(flag, 0, stream=stream)
        shmem.put(data, np.full(2, 5.0), 0)
        shmem.p(flag, 1, 0)
    assert result.tolist() == [5, 5] and flag == 0


@shmem.kernel
def increment_after_flag(block, n_blocks, flag, value):
    shmem.wait_until(flag, shmem.CMP_EQ, 1)
    value[0] += 1


@pytest.mark.pes(1)
def test_pending_kernel_that_waits_delays_kernels_but_not_puts():
    flag, value, stream = shmem.zeros(1, "int64"), np.zeros(1), make_delayed_stream()
    increment_after_flag(flag, value, blocks=1, stream=stream)
    shmem.host_call(time.sleep, 0.03, stream=stream)
    kernels.add(value, value, out=value, stream=stream)
    shmem.p(flag, 1, 0)
    increment_after_flag(flag, value, blocks=1)
    assert value == 3


@pytest.mark.pes(1)
def test_step_and_its_threads_do_not_wait_for_the_step():
    def copy_twice(array):
        shmem.copy(array[:1], np.ones(1))
        thread = threading.Thread(target=shmem.copy, args=(array[1:], np.full(1, 2.0)))
        thread.start()
        thread.join()

    data = np.zeros(2)
    with shmem.Stream() as stream:
        shmem.host_call(copy_twice, data, stream=stream)
    assert data.tolist() == [1, 2]


@pytest.mark.pes(2)
@pytest.mark.parametrize("count", [1, LARGE_COUNT])
def test_sends_from_streams_and_caller_keep_issue_order(count):
    peer, received = 1 - shmem.my_pe(), np.zeros((4, count))
    first, second = make_delayed_stream(), shmem.Stream()
    shmem.send(np.full(count, 1.0), peer, stream=first)
    shmem.send(np.full(count, 2.0), peer, stream=second)
    request = shmem.isend(np.full(count, 3.0), peer)
    shmem.sendrecv(received[0], np.full(1, 4.0), peer, peer)
    for row in received[1:]:
        shmem.recv(row, peer)
    request.wait()
    assert received[:, 0].tolist() == [1, 2, 3, 4]
    assert (request.pe, request.count) == (peer, count)


@pytest.mark.pes(1)
def test_receives_with_wildcard_keep_issue_order():
    first, second, stream = np.zeros(1), np.zeros(1), make_delayed_stream()
    shmem.send(np.full(1, 1.0), 0)
    shmem.send(np.full(1, 2.0), 0)
    shmem.recv(first, None, stream=stream)
    shmem.recv(second, 0)
    stream.synchronize()
    assert (first, second) == (1, 2)


@pytest.mark.pes(1)
def test_isend_behind_blocked_stream_returns_at_once():
    received = np.zeros(3)
    with block_stream() as stream:
        shmem.send(np.full(1, 1.0), 0, stream=stream)
        request = shmem.isend(np.full(1, 2.0), 0)
        shmem.sendrecv(received[2:], np.full(1, 3.0), 0, 0, send_tag=1, recv_tag=1)
        assert not request.test()
    shmem.recv(received[:1], 0)
    shmem.recv(received[1:2], 0)
    request.wait()
    assert received.tolist() == [1, 2, 3]


@pytest.mark.pes(1)
@pytest.mark.parametrize("has_stream", [False, True])
def test_collective_inside_host_call_raises(has_stream):
    data, stream = np.ones(1), shmem.Stream()
    inner = shmem.Stream() if has_stream else None
    shmem.allreduce(data, data)
    with pytest.raises(shmem.ShmemError, match="step of a stream"):
        shmem.host_call(lambda: shmem.allreduce(data, data, stream=inner), stream=stream)
        stream.synchronize()


@pytest.mark.pes(2, timeout=60)
def test_many_streams_with_pending_collectives_complete_in_order():
    rows = np.arange(400.0).reshape(-1, 1)
    streams = [shmem.Stream() for _ in rows]
    shmem.barrier_all()
    time.sleep(0.2 * shmem.my_pe())
    for row, stream in zip(rows, streams, strict=True):
        shmem.allreduce(row, row, stream=stream)
    shmem.barrier_all()
    assert rows.ravel().tolist() == list(range(0, 800, 2))


@pytest.mark.pes(1)
def test_streams_parked_behind_endless_wait_raise_deadlock():
    flag, streams = shmem.zeros(1, "int64"), [shmem.Stream() for _ in range(4)]
    shmem.wait_until(flag, shmem.CMP_EQ, 1, stream=streams[0])
    for stream in streams:
        shmem.barrier_all(stream)
    streams[1].wait_stream(streams[3])
    with pytest.raises(shmem.DeadlockError):
        streams[1].synchronize()


@pytest.mark.pes(1)
def test_submit_to_slow_stream_bounds_backlog():
    stream, finished, backlog = shmem.Stream(), [], 0
    for index in range(backpressure.SOFT_LIMIT + 500):
        shmem.host_call(lambda: finished.append(time.sleep(0.0003)), stream=stream)
        backlog = max(backlog, index + 1 - len(finished))
    assert backlog <= backpressure.SOFT_LIMIT


@pytest.mark.pes(1)
def test_submit_to_stream_that_waits_for_submitter_continues():
    order, count = [], backpressure.SOFT_LIMIT + 10
    with block_stream() as stream:
        for index in range(count):
            shmem.host_call(order.append, index, stream=stream)
    assert order == list(range(count))


@pytest.mark.pes(1)
def test_submit_at_hard_limit_of_stalled_stream_raises_deadlock(monkeypatch):
    monkeypatch.setattr(backpressure, "HARD_LIMIT", backpressure.SOFT_LIMIT)
    stream, flag = shmem.Stream(), shmem.zeros(1, "int64")
    shmem.wait_until(flag, shmem.CMP_EQ, 1, stream=stream)
    with pytest.raises(shmem.DeadlockError, match="1024 calls pending"):
        for _ in range(backpressure.SOFT_LIMIT):
            shmem.host_call(int, stream=stream)


@pytest.mark.pes(1, timeout=30)
def test_signal_handler_at_each_line_of_submit_can_use_the_stream():
    stream, calls, signals = shmem.Stream(), [], []

    def handle_signal(*_):
        signals.append(None)
        shmem.host_call(calls.append, "handler", stream=stream)
        stream.synchronize()
        assert calls.count("handler") == len(signals)

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in (stream_queue.__file__, task_queue.__file__):
            return None
        signal.raise_signal(signal.SIGUSR1)
        return trace

    previous = signal.signal(signal.SIGUSR1, handle_signal)
    sys.settrace(trace)
    try:
        shmem.host_call(calls.append, "main", stream=stream)
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, previous)
    stream.synchronize()
    assert len(signals) > 10 and calls.count("main") == 1


@pytest.mark.pes(1)
@pytest.mark.parametrize("create", [shmem.Stream, shmem.CommQueue])
def test_interrupt_while_thread_starts_leaves_no_thread(create, monkeypatch):
    started, start = [], threading.Thread.start

    def start_with_interrupt(thread):
        started.append(thread)
        signal.raise_signal(signal.SIGINT)
        start(thread)

    shmem.barrier_all()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start_with_interrupt)
        create()
    signal.signal(signal.SIGINT, previous)
    started[0].join(20)
    assert not started[0].is_alive()


@pytest.mark.pes(2)
@pytest.mark.parametrize("written", ["source", "target"])
def test_large_fortran_order_collective_waits_for_pending_write(written):
    arrays = {role: np.ones((150, 300), order="F") for role in ("target", "source")}
    fives = np.full((150, 300), 5.0, order="F")
    shmem.allreduce(**arrays)  # compiling would outlast the stream's delay
    stream = make_delayed_stream()
    shmem.copy(arrays[written], fives, stream)
    shmem.allreduce(**arrays)
    stream.synchronize()
    assert (arrays["target"] == (10 if written == "source" else 2)).all()
