"""Point-to-point messages between real PEs."""

import contextlib
import gc
import threading
import time
import weakref

import numpy as np
import pytest

import shmem
from shmem.abi.p2p import FRAGMENT_BYTES, MAX_EAGER_BYTES
from shmem.job.lifecycle import get_current_job
from shmem.p2p.endpoint import job_endpoint

pytestmark = pytest.mark.multi_host(2)

LONG = 300_000
SIZES = [0, 1, 16, 17, 1000, MAX_EAGER_BYTES, MAX_EAGER_BYTES + 1, 3 * FRAGMENT_BYTES, 2_500_001]


def make_data(seed, size, dtype="uint8"):
    return np.random.default_rng(seed).integers(1, 100, size).astype(dtype)


def local_pes():
    pe, n = shmem.my_pe(), shmem.n_pes()
    return pe, (pe - 1) % n, (pe + 1) % n


@pytest.mark.pes(1, 2, 3)
def test_sendrecv_ring_of_any_size_and_placement_is_correct():
    pe, left, right = local_pes()
    heap = shmem.empty(max(SIZES), "uint8")
    for size in SIZES:
        for source in (heap[:size], np.empty(size, "uint8")):
            source[:] = make_data([pe, size], size)
            target = np.full(size + 3, 255, "uint8")
            assert shmem.sendrecv(target, source, right, left) == size
            np.testing.assert_array_equal(target[:size], make_data([left, size], size))
            assert target[size:].tolist() == [255] * 3


@pytest.mark.pes(2)
@pytest.mark.parametrize("zeros", [np.zeros, shmem.zeros], ids=["ordinary", "heap"])
@pytest.mark.single_host("accesses a peer through shared memory")
def test_send_with_progressing_receiver_restarts_timeout(zeros):
    pe, other, _ = local_pes()
    array, endpoint = zeros(LONG), job_endpoint.get(get_current_job())
    request = shmem.isend(array, other) if pe == 0 else None
    progress_count = endpoint.state.progress_count
    shmem.barrier()
    if request:
        request.wait()
        endpoint.poll_all()
        assert endpoint.state.progress_count > progress_count
    else:
        shmem.recv(array, other)


@pytest.mark.pes(2)
@pytest.mark.parametrize("rows", [3, 3000])
def test_messages_with_different_layouts_pair_in_logical_order(rows):
    my_pe, other, _ = local_pes()
    source, expected = (make_data(pe, (8, rows), "float64").T[::-1] for pe in (my_pe, other))
    buffer = np.full((rows + 1, 16), -1.0)
    shmem.sendrecv(buffer[:, ::2], source, other, other)
    later = np.full((8, rows), -1.0).T
    for request in [shmem.irecv(later, other), shmem.isend(source, other)]:
        request.wait()
    np.testing.assert_array_equal(buffer[:rows, ::2], expected)
    np.testing.assert_array_equal(later, expected)
    assert (buffer[:, 1::2] == -1).all() and (buffer[rows] == -1).all()

    in_place = source.copy()
    shmem.sendrecv(in_place, in_place, other, other)
    np.testing.assert_array_equal(in_place, expected)


@pytest.mark.pes(2)
def test_messages_of_any_non_object_dtype_are_correct():
    pe, other, _ = local_pes()
    for dtype in ["bool", "float16", "complex128", "U3", "M8[s]", "i4,f8"]:
        target = np.zeros(5, dtype)
        shmem.send(make_data(pe, 5, dtype), other)
        assert shmem.recv(target, other) == 5
        np.testing.assert_array_equal(target, make_data(other, 5, dtype))


@pytest.mark.pes(2)
@pytest.mark.single_host("too slow over TCP")
def test_eager_sends_do_not_block_and_keep_order_per_tag_and_team():
    pe, other, _ = local_pes()
    backwards = shmem.Team.from_pes([1, 0])
    for number in range(3000):
        shmem.send(np.full(1 + number % 200, number), other, tag=number % 3)
    shmem.send(np.array([-1]), pe, team=backwards)
    shmem.barrier_all()
    target = np.zeros(200, int)
    assert shmem.recv(target, pe, team=backwards) == 1 and target[0] == -1
    for tag in (2, 0, 1):
        for number in range(tag, 3000, 3):
            count = shmem.recv(target, other, tag)
            assert target[:count].tolist() == [number] * (1 + number % 200)


@pytest.mark.pes(3)
@pytest.mark.parametrize("seed", range(3))
def test_requests_complete_in_any_order(seed):
    pe = shmem.my_pe()
    shared = np.random.default_rng(seed)
    messages = [
        (*shared.integers(3, size=3).tolist(), shared.choice(SIZES[:-1])) for _ in range(90)
    ]
    heap = shmem.empty((len(messages), max(SIZES[:-1])), "uint8")
    requests, received = [], []
    for number, (sender, receiver, tag, size) in enumerate(messages):
        if sender == pe:
            source = heap[number, :size] if number % 2 else np.empty(size, "uint8")
            source[:] = make_data(number, size)
            requests.append(shmem.isend(source, receiver, tag))
    for number, (sender, receiver, tag, size) in sorted(enumerate(messages), key=lambda m: m[1][2]):
        if receiver == pe:
            received.append((number, np.zeros(size, "uint8")))
            requests.append(shmem.irecv(received[-1][1], sender, tag))
    for index in np.random.default_rng(pe).permutation(len(requests)):
        requests[index].wait()
    for number, target in received:
        np.testing.assert_array_equal(target, make_data(number, target.size))


@pytest.mark.pes(2)
@pytest.mark.parametrize("absent", ["sender", "receiver"])
def test_request_progresses_during_collective(absent):
    data = make_data(0, 10 * LONG) if shmem.my_pe() == 0 else np.zeros(10 * LONG, "uint8")
    request = shmem.isend(data, 1) if shmem.my_pe() == 0 else shmem.irecv(data, 0)
    if absent != ("sender", "receiver")[shmem.my_pe()]:
        request.wait()
    shmem.barrier_all()
    request.wait()
    np.testing.assert_array_equal(data, make_data(0, 10 * LONG))


@pytest.mark.pes(3)
def test_irecv_from_any_pe_completes_by_polling():
    if shmem.my_pe():
        shmem.barrier_all()
        shmem.send(np.full(shmem.my_pe() ** 16, shmem.my_pe()), 0)
        return
    targets = np.zeros((2, 2**16), int)
    requests = [shmem.irecv(target, None) for target in targets]
    assert not requests[0].test()
    with pytest.raises(shmem.ShmemError, match="not done"):
        _ = requests[0].count
    shmem.barrier_all()
    while not all(request.test() for request in requests):
        time.sleep(0.001)
    assert sorted((r.pe, r.count) for r in requests) == [(1, 1), (2, 2**16)]
    assert targets.sum(axis=1).tolist() == [r.pe * r.count for r in requests]


@pytest.mark.pes(2)
def test_messages_from_concurrent_threads_are_correct():
    pe, other, _ = local_pes()
    targets = np.zeros((3, 20, LONG // 8), "uint8")

    def exchange_messages(tag):
        for step, target in enumerate(targets[tag]):
            shmem.sendrecv(target, make_data([pe, tag, step], target.size), other, other, tag, tag)

    threads = [threading.Thread(target=exchange_messages, args=(tag,)) for tag in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for tag, step in np.ndindex(3, 20):
        np.testing.assert_array_equal(targets[tag, step], make_data([other, tag, step], LONG // 8))


@pytest.mark.pes(2)
def test_messages_on_streams_and_in_graphs_are_correct():
    pe, other, _ = local_pes()
    source, target = np.zeros(LONG, "int32"), np.zeros(LONG, "int32")
    with shmem.capture() as graph:
        received_copy = graph.temporary(LONG, "int32")
        shmem.sendrecv(received_copy, source, other, other)
        shmem.copy(target, received_copy)
        with pytest.raises(shmem.CaptureError):
            shmem.isend(source, other)
    for step in range(2):
        source[:] = make_data([pe, step], LONG)
        graph.replay()
        np.testing.assert_array_equal(target, make_data([other, step], LONG))

    target[::2] = 0
    with shmem.Stream() as sending, shmem.Stream() as receiving:
        shmem.send(source[::2], other, stream=sending)
        shmem.recv(target[::2], other, stream=receiving)
    np.testing.assert_array_equal(target, make_data([other, 1], LONG))


@pytest.mark.pes(2)
def test_recv_after_sender_finalized_succeeds():
    if shmem.my_pe() == 0:
        shmem.send(np.arange(5), 1, tag=1)
        shmem.isend(make_data(0, LONG), 1, tag=2)
        shmem.finalize()
        return
    long, short = np.zeros(LONG, "uint8"), np.zeros(5, int)
    shmem.recv(long, 0, tag=2)
    time.sleep(0.2)
    shmem.recv(short, 0, tag=1)
    assert short.tolist() == list(range(5))
    np.testing.assert_array_equal(long, make_data(0, LONG))


@pytest.mark.pes(2)
@pytest.mark.single_host("accesses a peer through shared memory")
def test_message_backlog_is_bounded_and_released():
    def get_shared_mebibytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "RssShmem" in line) >> 10

    block = np.zeros(16 << 10, "uint8")
    if shmem.my_pe() == 1:
        shmem.barrier_all()
        for _ in range(6000):
            shmem.recv(block, 0)
        return
    gc.collect()  # earlier jobs' segments
    before = get_shared_mebibytes()
    requests = [shmem.isend(block, 1) for _ in range(6000)]
    requests[2000].wait()
    assert not requests[-1].test()
    assert 30 < get_shared_mebibytes() - before < 70
    shmem.barrier_all()
    requests[-1].wait()
    deadline = time.monotonic() + 10
    while get_shared_mebibytes() - before > 16:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.pes(2)
@pytest.mark.parametrize(
    ("size", "buffer", "dtype"), [(4, 3, "int32"), (4, 4, "float32"), (LONG, LONG - 1, "int32")]
)
def test_message_larger_than_target_raises_on_both_pes(size, buffer, dtype):
    target = np.zeros(buffer, dtype)
    sizes = f"{size} elements of int32 .* {buffer} elements of {dtype}"
    with pytest.raises(shmem.MismatchError, match=sizes):
        if shmem.my_pe() == 0:
            shmem.send(np.ones(size, "int32"), 1)
            shmem.barrier_all()
        else:
            shmem.recv(target, 0)
    assert not target.any()


@pytest.mark.pes(2)
@pytest.mark.parametrize("call", ["recv", "recv from anyone", "long send", "short sends", "test"])
def test_message_with_finalized_peer_raises(call):
    shmem.barrier_all()
    if shmem.my_pe() == 1:
        return
    with pytest.raises(shmem.PeerError, match="PE 1 finalized"):
        if call.startswith("recv"):
            shmem.recv(np.zeros(1), 1 if call == "recv" else None)
        elif call == "long send":
            shmem.send(np.zeros(LONG), 1)
        request = shmem.irecv(np.zeros(1), 1)
        while True:
            request.test() if call == "test" else shmem.send(np.zeros(1), 1)
            time.sleep(0.01)


@pytest.mark.pes(2)
def test_deadlock_with_pending_requests_is_reported():
    _, other, _ = local_pes()
    shmem.irecv(np.zeros(1), other, tag=1)
    with pytest.raises(shmem.DeadlockError, match=r"send\(tag=7\) at .*test_messages.py"):
        shmem.send(np.zeros(LONG), other, tag=7)


@pytest.mark.pes(1)
def test_send_with_invalid_arguments_sends_nothing():
    data, freed = np.arange(3), shmem.zeros(3, int)
    shmem.sendrecv(freed, data, 0, 0)
    shmem.free(freed)
    for error, call, arguments in [
        (ValueError, shmem.send, (data, 1)),
        (ValueError, shmem.isend, (data, -1)),
        (TypeError, shmem.send, (data, None)),
        (ValueError, shmem.send, (data, 0, -1)),
        (ValueError, shmem.send, (data, 0, 2**70)),
        (TypeError, shmem.send, ([1], 0)),
        (TypeError, shmem.send, (data.astype(object), 0)),
        (ValueError, shmem.send, (freed, 0)),
        (ValueError, shmem.recv, (np.broadcast_to(data, 3), 0)),
        (ValueError, shmem.sendrecv, (data.copy(), data, 0, 5)),
    ]:
        with pytest.raises(error):
            call(*arguments)
    assert not shmem.irecv(data, 0).test()


@pytest.mark.pes(1)
def test_recv_interrupted_after_posting_retains_target_and_fails_job(monkeypatch):
    start = shmem.api.messages._start_slow_request

    def interrupt(*arguments):
        start(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("shmem.api.messages._start_slow_request", interrupt)
    target = np.zeros(4)
    alive = weakref.ref(target)
    with contextlib.suppress(KeyboardInterrupt):
        shmem.irecv(target, 0)
    del target
    assert alive() is not None
    with pytest.raises(shmem.PeerError, match="KeyboardInterrupt"):
        shmem.send(np.ones(4), 0)
