"""Streams and events, and the order of calls across them."""

import itertools
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest

import shmem
from shmem import kernels

pytestmark = pytest.mark.multi_host(2)


def make_blocked_stream():
    """Return a blocked stream and the function that unblocks it."""
    stream, release_event = shmem.Stream(), threading.Event()
    shmem.host_call(release_event.wait, 60, stream=stream)
    return stream, release_event.set


@pytest.mark.pes(2)
def test_stream_is_asynchronous_and_ordered():
    a, total = np.zeros(3), np.zeros(3)
    stream, release = make_blocked_stream()
    with stream:
        kernels.fill(a, 1 + shmem.my_pe(), stream=stream)
        shmem.allreduce(total, a, stream=stream)
        shmem.copy(a, total, stream=stream)
        assert not stream.query() and not a.any()
        release()
    assert stream.query() and a.tolist() == [3, 3, 3]


@pytest.mark.pes(1)
def test_event_orders_two_streams():
    (first, release), second, order = make_blocked_stream(), shmem.Stream(), []
    assert shmem.Event().query()
    shmem.host_call(order.append, "first", stream=first)
    event = first.record_event()
    second.wait_event(event)
    shmem.host_call(order.append, "second", stream=second)
    time.sleep(0.02)
    assert not event.query() and not second.query() and not order
    release()
    second.synchronize()
    event.synchronize()
    assert event.query() and order == ["first", "second"]


@pytest.mark.pes(1)
def test_wait_event_ignores_later_record():
    first, second, release_event = shmem.Stream(), shmem.Stream(), threading.Event()
    event = first.record_event()
    shmem.host_call(release_event.wait, 60, stream=first)
    second.wait_event(event)
    event.record(first)
    second.synchronize()
    assert not event.query()
    release_event.set()
    second.wait_stream(first)
    second.synchronize()
    assert first.query()


@pytest.mark.pes(2)
def test_capture_includes_multiple_streams():
    first, second = shmem.Stream(), shmem.Stream()
    a, out, outside = np.ones(2), np.zeros(2), first.record_event()
    with shmem.capture() as graph:
        total = graph.temporary(2)
        shmem.allreduce(total, a, stream=first)
        inside = first.record_event()
        second.wait_event(inside)
        kernels.add(total, a, out=out, stream=second)
        with pytest.raises(shmem.CaptureError, match="same capture"):
            second.wait_event(outside)
    with pytest.raises(shmem.CaptureError, match="same capture"):
        second.wait_event(inside)
    first.synchronize()
    second.synchronize()
    assert not out.any()
    graph.replay()
    assert out.tolist() == [3, 3]


@pytest.mark.pes(2)
def test_identical_calls_on_streams_pair_in_issue_order():
    """Each PE blocks a different stream, and one uses none for its last call."""
    pe = shmem.my_pe()
    sources, targets = np.array([[1], [10], [100], [1000]]), np.zeros((4, 1), int)
    with shmem.capture() as graph:
        shmem.allreduce(targets[2], sources[2])
    graph.replay()
    targets[2] = 0
    (blocked, release), free = make_blocked_stream(), shmem.Stream()
    streams = (blocked, free) if pe else (free, blocked)
    shmem.allreduce(targets[0], sources[0], stream=streams[0])
    shmem.allreduce(targets[1], sources[1], stream=streams[1])
    graph.replay(stream=free if pe else blocked)
    timer = threading.Timer(0.05, release)
    timer.start()
    shmem.allreduce(targets[3], sources[3], stream=free if pe else None)
    if pe:
        free.synchronize()
    assert targets.ravel().tolist() == [2, 20, 200, 2000]
    timer.join()


@pytest.mark.pes(2)
@pytest.mark.parametrize("count", [3, 200_000])
@pytest.mark.parametrize("as_graph", [False, True])
def test_cached_stream_call_with_late_peer_returns(count, as_graph):
    pe, stream, go = shmem.my_pe(), shmem.Stream(), shmem.zeros(1, "int64")
    source, total = shmem.zeros(count), np.zeros(count)
    with shmem.capture() as graph:
        shmem.allreduce(total, source)
    call = graph.replay if as_graph else partial(shmem.allreduce, total, source)
    for iteration in range(1, 7):
        source[:] = np.arange(count) * (iteration + pe)
        is_late = iteration > 2 and iteration % 2 == pe
        if is_late:
            shmem.wait_until(go, shmem.CMP_EQ, iteration)
        call(stream=stream)
        if iteration > 2 and not is_late:
            assert not stream.query()
            call(stream=stream)  # queued behind the partly executed call
            shmem.atomic_set(go, iteration, 1 - pe)
        elif is_late:
            call()
        stream.synchronize()
        assert np.array_equal(total, np.arange(count) * (2 * iteration + 1))


@pytest.mark.pes(2)
def test_cached_stream_call_with_mismatch_raises():
    stream, data = shmem.Stream(), np.ones(4)
    for _ in range(2):
        shmem.allreduce(data, data, stream=stream)
        stream.synchronize()
    part = data[shmem.my_pe() :]
    with pytest.raises(shmem.MismatchError):
        shmem.allreduce(part, part, stream=stream)
        stream.synchronize()
    assert data.tolist() == [4] * 4


@pytest.mark.pes(1)
def test_cached_copy_of_any_size_layout_and_overlap_is_correct():
    data = np.arange(200_000)
    for count in (1, 1, 0, 7, 5000, 60_000):
        for target, source in itertools.permutations(
            [
                slice(0, count),
                slice(1, count + 1),
                slice(3, 3 + 2 * count, 2),
                slice(-count or len(data), None),
            ],
            2,
        ):
            expected = data.copy()
            expected[target] = data[source].copy()
            shmem.copy(data[target], data[source])
            assert np.array_equal(data, expected)
    with pytest.raises(ValueError, match="target"):
        shmem.copy(data[:2], data[2:5])
    data.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        shmem.copy(data[:2], data[2:4])


@pytest.mark.pes(2)
def test_blocking_replay_waits_for_stream_calls_of_team():
    a = np.ones(1)
    with shmem.capture() as graph:
        shmem.allreduce(a, a)
    graph.replay()
    stream = shmem.Stream()
    shmem.host_call(time.sleep, 0.05, stream=stream)
    shmem.allreduce(a, np.full(1, 5.0), stream=stream)
    graph.replay()
    assert a == 20


@pytest.mark.pes(2)
def test_host_call_error_fails_job():
    stream, a = shmem.Stream(), np.zeros(1)
    shmem.barrier_all()
    with pytest.raises([ZeroDivisionError, shmem.PeerError][shmem.my_pe()]):
        shmem.host_call(divmod, 1, shmem.my_pe(), stream=stream)
        shmem.allreduce(a, np.ones(1), stream=stream)
        stream.synchronize()
    assert a == 0


@pytest.mark.pes(1)
def test_graph_close_in_failed_job_retains_arrays_of_running_replay():
    stream, other, thread_barrier = shmem.Stream(), shmem.Stream(), threading.Barrier(2, timeout=60)
    target = np.zeros(3)
    with shmem.capture() as graph:
        shmem.host_call(thread_barrier.wait)
        shmem.host_call(thread_barrier.wait)
        shmem.copy(target, np.ones(3))
    target_reference = weakref.ref(target)
    del target
    with pytest.raises(ZeroDivisionError), graph:
        graph.replay(stream=stream)
        thread_barrier.wait()
        shmem.host_call(divmod, 1, 0, stream=other)
        other.synchronize()
    is_alive = target_reference() is not None
    thread_barrier.wait()
    assert is_alive


@pytest.mark.pes(1)
def test_host_call_waiting_for_own_stream_raises():
    stream = shmem.Stream()
    with pytest.raises(shmem.ShmemError, match="would wait for"):
        shmem.host_call(stream.synchronize, stream=stream)
        stream.synchronize()


@pytest.mark.pes(1)
def test_free_and_finalize_wait_for_streams():
    a, out, stream = shmem.full(4, 7.0), np.zeros((2, 4)), shmem.Stream()
    shmem.host_call(time.sleep, 0.05, stream=stream)
    shmem.copy(out[0], a, stream=stream)
    shmem.free(a)
    assert out[0].tolist() == [7] * 4
    shmem.host_call(time.sleep, 0.05, stream=stream)
    shmem.copy(out[1], out[0], stream=stream)
    shmem.finalize()
    assert out[1].tolist() == [7] * 4


@pytest.mark.pes(1)
def test_stream_calls_with_wrong_types_raise():
    with pytest.raises(TypeError, match="Stream"):
        shmem.barrier_all(stream=0)
    with pytest.raises(TypeError, match="Event"):
        shmem.Stream().wait_event(shmem.Stream())
