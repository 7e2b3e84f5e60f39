"""The semantics of capture and replay."""

import gc
import random
import threading
import time
import weakref

import numpy as np
import pytest

import shmem
from shmem import kernels

pytestmark = pytest.mark.multi_host(3)


def capture_counter(counter):
    """Return a graph that adds the PE count to `counter`."""
    one = np.ones_like(counter)
    with shmem.capture() as graph:
        total = graph.temporary(counter.shape, counter.dtype)
        shmem.allreduce(total, one)
        kernels.add(counter, total, out=counter)
    return graph


@pytest.mark.pes(1)
def test_replay_changed_inputs_uses_captured_scalars_and_current_arrays():
    a, out, factor = np.arange(4), np.zeros(4, int), 2
    with shmem.capture() as graph:
        kernels.scale(a, factor, out=out)
    assert not out.any()
    factor = 100
    a += 1
    graph.replay()
    assert out.tolist() == [2, 4, 6, 8]


@pytest.mark.pes(2)
def test_replay_times_argument_repeats_or_raises():
    counter = np.zeros(1, int)
    graph = capture_counter(counter)
    for times, expected in ((0, 0), (1, 2), (1, 4), (np.int8(5), 14), (1, 16), (0, 16)):
        graph.replay(times=times)
        assert counter == expected
    for times, error in ((-1, ValueError), (1.0, TypeError), (None, TypeError)):
        with pytest.raises(error, match="times"):
            graph.replay(times)
    with pytest.raises(TypeError, match="Stream"):
        graph.replay(stream="default")
    graph.replay()
    assert counter == 18


@pytest.mark.pes(1)
def test_replay_empty_graph_and_empty_arrays_succeed():
    with shmem.capture() as empty_graph:
        pass
    empty_graph.replay(times=3)
    empty, calls = np.zeros(0), []
    with shmem.capture() as graph:
        first, second = graph.temporary(0), graph.temporary((0, 3))
        shmem.allgather(first, empty)
        shmem.allreduce(second, empty)
        kernels.add(first, first, out=empty)
        shmem.host_call(calls.append, second)
    graph.replay()
    assert [array.shape for array in calls] == [(0, 3)]


@pytest.mark.pes(1)
def test_capture_unsupported_calls_raise():
    a, stream, other = shmem.zeros(4), shmem.Stream(), capture_counter(np.zeros(1))
    other.replay()
    event = stream.record_event()
    calls = [
        lambda: shmem.zeros(4),
        lambda: shmem.free(a),
        lambda: shmem.allgather_object(1),
        lambda: shmem.capture().__enter__(),
        stream.synchronize,
        stream.query,
        event.synchronize,
        event.query,
        other.replay,
    ]
    with shmem.capture() as graph:
        for call in (*calls, graph.replay, graph.explain):
            with pytest.raises(shmem.CaptureError):
                call()
        kernels.fill(a, 3)
    graph.replay()
    assert a.tolist() == [3] * 4


@pytest.mark.pes(1)
@pytest.mark.parametrize("make", [np.zeros, shmem.zeros])
def test_capture_unrecorded_write_raises(make):
    a, b = make(4), make(4)
    with pytest.raises(shmem.CaptureError, match="not recorded"), shmem.capture() as graph:
        shmem.copy(b, a)
        a += 1
    with pytest.raises(shmem.CaptureError, match="closed"):
        graph.replay()


@pytest.mark.pes(2)
@pytest.mark.single_host("accesses a peer through shared memory")
def test_capture_write_by_peer_or_stream_is_allowed():
    a, b, stream, event = shmem.zeros(1), np.zeros(1), shmem.Stream(), threading.Event()
    peer_view = shmem.ptr(a, 1 - shmem.my_pe())
    shmem.barrier_all()
    with shmem.capture() as graph:
        shmem.copy(b, a)
        peer_view[0] = 1
        while not a[0]:
            time.sleep(0.001)
    graph.replay()
    assert b == 1

    c = np.zeros(1)
    shmem.host_call(lambda: event.wait(60) and c.fill(2), stream=stream)
    with shmem.capture() as graph:
        shmem.copy(b, c)
        event.set()
        while not c[0]:
            time.sleep(0.001)
    graph.replay()
    assert b == 2


@pytest.mark.pes(1)
def test_capture_exception_restores_eager_calls():
    a = np.zeros(2)
    with pytest.raises(KeyError), shmem.capture():
        kernels.fill(a, 1)
        raise KeyError
    shmem.allreduce(a, np.full(2, 5.0))
    assert a.tolist() == [5, 5]


@pytest.mark.pes(1)
def test_capture_call_on_other_thread_runs_eagerly():
    a, b = np.zeros(2), np.zeros(2)
    with shmem.capture():
        thread = threading.Thread(target=shmem.allreduce, args=(b, np.ones(2)))
        thread.start()
        thread.join()
        shmem.allreduce(a, np.ones(2))
    assert a.tolist() == [0, 0] and b.tolist() == [1, 1]


@pytest.mark.pes(1)
def test_temporary_direct_access_or_use_outside_its_graph_raises():
    out = np.zeros((3, 2))
    with shmem.capture() as graph:
        matrix = graph.temporary((2, 3))
        shmem.copy(matrix.reshape(6), np.arange(6.0))
        shmem.copy(out, matrix.T)
        with pytest.raises(shmem.CaptureError):
            np.asarray(matrix)
        with pytest.raises(TypeError):
            matrix[[0, 1]]
        with pytest.raises(ValueError):
            matrix.T.reshape(6)
        with pytest.raises(ValueError):
            graph.temporary(-1)
        with pytest.raises(shmem.HeapError):
            graph.temporary(1 << 50)
    graph.replay()
    assert out.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(shmem.CaptureError):
        graph.temporary(1)
    with pytest.raises(shmem.CaptureError):
        shmem.copy(out, matrix)
    with shmem.capture(), pytest.raises(shmem.CaptureError):
        shmem.copy(out, matrix)


@pytest.mark.pes(1)
def test_host_call_in_graph_runs_in_order_with_temporaries_as_arrays():
    a, calls = np.arange(3), []
    with shmem.capture() as graph:
        doubled = graph.temporary(3, int)
        kernels.add(a, a, out=doubled)
        shmem.host_call(lambda array, label: calls.append((label, array.tolist())), doubled, "x")
        shmem.host_call(lambda: a.__iadd__(1))
        with pytest.raises(TypeError, match="function"):
            shmem.host_call(3)
    graph.replay(times=2)
    assert calls == [("x", [0, 2, 4]), ("x", [2, 4, 6])]


@pytest.mark.pes(2)
def test_host_call_exception_raises_peer_error_on_waiting_pe():
    with shmem.capture() as graph:
        shmem.host_call(divmod, 1, shmem.my_pe())
        shmem.barrier_all()
    with pytest.raises([ZeroDivisionError, shmem.PeerError][shmem.my_pe()]):
        graph.replay()


@pytest.mark.pes(1)
@pytest.mark.parametrize("release", ["close", "drop"])
def test_graph_closed_or_deleted_releases_its_arrays(release):
    counter = np.zeros(1)
    graph, reference = capture_counter(counter), weakref.ref(counter)
    del counter
    graph.replay()
    graph.replay()
    assert reference() == 2
    if release == "close":
        graph.close()
    else:
        del graph
    gc.collect()
    assert reference() is None


@pytest.mark.pes(2)
def test_replay_freed_operand_raises():
    counter, unrelated = shmem.zeros(1), shmem.zeros(1)
    graph = capture_counter(counter)
    graph.replay()
    shmem.free(unrelated)
    graph.replay()
    shmem.free(counter)
    successor = shmem.zeros(1)
    with pytest.raises(shmem.CaptureError, match="freed"):
        graph.replay()
    assert successor == 0


@pytest.mark.pes(1)
def test_close_pending_replay_waits_and_frees_temporaries():
    shmem.init(heap_size="1M")
    counter, stream = np.zeros(1), shmem.Stream()
    with capture_counter(counter) as graph:
        shmem.host_call(time.sleep, 0.05, stream=stream)
        graph.replay(times=3, stream=stream)
    assert counter == 3
    graph.close()
    with pytest.raises(shmem.CaptureError, match="closed"):
        graph.replay()
    for _ in range(40):  # in all, more than the arena holds
        with shmem.capture() as graph:
            graph.temporary(30 << 20, "uint8")
        graph.close()


@pytest.mark.pes(2)
def test_replay_destroyed_team_or_finalized_job_raises():
    team, a = shmem.Team.from_pes([1, 0]), np.ones(1)
    with shmem.capture() as on_team:
        shmem.allreduce(a, a, team=team)
    on_world = capture_counter(a)
    on_team.replay()
    on_world.replay()
    team.destroy()
    with pytest.raises(ValueError, match="destroyed"):
        on_team.replay()
    on_world.replay()
    shmem.finalize()
    with pytest.raises(shmem.ShmemError, match="finalized"):
        on_world.replay()
    assert a == 6


@pytest.mark.pes(3)
@pytest.mark.parametrize("difference", ["count", "missing"])
def test_replay_different_collective_sequences_raise_mismatch(difference):
    a, differs = np.zeros(4), shmem.my_pe() == 2
    with shmem.capture() as graph:
        shmem.allreduce(a[:1], np.ones(1))
        if not (differs and difference == "missing"):
            shmem.allreduce(a[2 : 3 + differs], np.ones(1 + differs))
    with pytest.raises(shmem.MismatchError, match=r"collective 1 is allreduce.*on PE 2"):
        graph.replay()
    assert not a.any()


@pytest.mark.pes(2)
def test_replay_against_equal_eager_call_raises_mismatch():
    a = np.ones(1)
    with shmem.capture() as graph:
        shmem.allreduce(a, a)
    graph.replay()
    with pytest.raises(shmem.MismatchError):
        graph.replay() if shmem.my_pe() else shmem.allreduce(a, a)
    assert a == 2


@pytest.mark.pes(2, 3, 5)
@pytest.mark.single_host("too slow over TCP")
def test_replay_mixed_with_allgathers_under_delays_is_correct():
    rank, n_pes = shmem.my_pe(), shmem.n_pes()
    cases = []
    for count, make in ((3, np.empty), (3, shmem.empty), (5000, np.empty), (5000, shmem.empty)):
        a, b, out = (make(size, np.int64) for size in (count, count, count * n_pes))
        with shmem.capture() as graph:
            all_a, all_b = (graph.temporary(out.size, np.int64) for _ in range(2))
            shmem.allgather(all_a, a)
            shmem.allgather(all_b, b)
            kernels.add(all_a, all_b, out=out)
        cases.append((graph, a, b, out, np.arange(out.size)))

    shared_rng, private_rng, stream = random.Random(0), random.Random(1 + rank), shmem.Stream()
    for iteration in range(3000):
        graph, a, b, out, pattern = shared_rng.choice(cases)
        a[...], b[...] = pattern[rank * a.size :][: a.size] + iteration, iteration
        if private_rng.random() < 0.01:
            time.sleep(private_rng.random() * 0.003)
        if shared_rng.random() < 0.4:
            shmem.allgather(out, a)
            assert np.array_equal(out, pattern + iteration)
            continue
        if private_rng.random() < 0.1:
            graph.replay(stream=stream)
            stream.synchronize()
        else:
            graph.replay()
        assert np.array_equal(out, pattern + 2 * iteration)


@pytest.mark.pes(1, 2)
@pytest.mark.parametrize("optimize", [False, True])
def test_replay_non_temporal_stores_write_exact_range(optimize, monkeypatch):
    monkeypatch.setenv("SHMEM_STREAMING_SIZE", "1")
    for count, shift in [(16385, 0), (50_001, 1), (32768, 3)]:
        x = np.arange(count, dtype=np.float32) + shmem.my_pe()
        sums, gathered = (np.full(count * n + 8, -1, np.float32) for n in (1, shmem.n_pes()))
        with shmem.capture(optimize=optimize) as graph:
            kernels.add(x, 2, out=sums[shift : shift + count], blocks=1)
            shmem.allgather(gathered[shift:], x)
        graph.replay()
        sources = [np.arange(count) + pe for pe in range(shmem.n_pes())]
        head, tail = [-1] * shift, [-1] * (8 - shift)
        assert np.array_equal(sums, np.concatenate([head, x + 2, tail]))
        assert np.array_equal(gathered, np.concatenate([head, *sources, tail]))
