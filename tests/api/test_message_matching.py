"""Wildcard tags, probes, cancellation and object messages."""

import copyreg
import ctypes
import mmap
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import shmem
from shmem import dispatch
from shmem.abi.state import process

pytestmark = pytest.mark.multi_host(2)

LONG = 50_000


def make_data(seed, size):
    return np.random.default_rng(seed).integers(1, 1 << 40, size)


@pytest.mark.pes(2)
def test_recv_with_any_tag_takes_oldest_message_of_its_team():
    my_pe = shmem.my_pe()
    peer, other_team, target = 1 - my_pe, shmem.TEAM_WORLD.split(0), np.zeros(LONG, int)
    shmem.send(np.array([-1]), peer, tag=4, team=other_team)
    sizes = {9: 1, 2: LONG, 7: 3, 1 << 62: 2}
    sends = [shmem.isend(make_data([my_pe, tag], size), peer, tag) for tag, size in sizes.items()]
    assert shmem.recv(target, peer, tag=7) == 3  # queues the messages before it
    for tag in (9, 2, 1 << 62):
        request = shmem.irecv(target, None if tag == 2 else peer, tag=None)
        request.wait()
        assert (request.pe, request.tag, request.count) == (peer, tag, sizes[tag])
        assert np.array_equal(target[: request.count], make_data([peer, tag], sizes[tag]))
    assert shmem.recv(target, None, tag=None, team=other_team) == 1 and target[0] == -1
    for request in sends:
        request.wait()

    envelopes = [(peer, 1), (None, None), (peer, 0), (peer, None), (None, 0), (None, None)]
    targets = np.full((len(envelopes), 1), -1)
    receives = [shmem.irecv(each, *key) for each, key in zip(targets, envelopes, strict=True)]
    shmem.barrier()
    for value, tag in enumerate([0, 0, 5, 1, 5, 0]):
        shmem.send(np.array([value]), peer, tag)
    for request in receives:
        request.wait()
    assert targets.ravel().tolist() == [3, 0, 1, 2, 5, 4]


@pytest.mark.pes(2)
def test_recv_with_any_tag_waits_for_earlier_recv_on_stream():
    peer, first, second = 1 - shmem.my_pe(), np.zeros(1, int), np.zeros(1, int)
    is_released = threading.Event()
    with shmem.Stream() as stream:
        shmem.host_call(is_released.wait, stream=stream)
        shmem.recv(first, peer, tag=3, stream=stream)
        request = shmem.irecv(second, peer, tag=None)
        shmem.send(np.array([1]), peer, tag=3)
        shmem.send(np.array([2]), peer, tag=4)
        is_released.set()
    request.wait()
    assert (first[0], second[0], request.tag) == (1, 2, 4)


@pytest.mark.pes(2)
def test_cancel_withdraws_only_unmatched_receives():
    peer, targets = 1 - shmem.my_pe(), np.full((2, 4), -1)
    cancelled, kept = shmem.irecv(targets[0, ::2], None, None), shmem.irecv(targets[1], peer, 3)
    assert cancelled.cancel() and cancelled.test()
    assert (cancelled.pe, cancelled.tag, cancelled.count) == (None, None, 0)
    shmem.barrier()
    send = shmem.isend(np.arange(4), peer, 3)
    assert not send.cancel()
    kept.wait()
    assert not kept.cancel()
    assert targets.tolist() == [[-1] * 4, [0, 1, 2, 3]]


@pytest.mark.pes(2)
def test_probe_describes_message_without_receiving_it():
    my_pe = shmem.my_pe()
    peer, backwards = 1 - my_pe, shmem.Team.from_pes([1, 0])
    assert shmem.iprobe() is None
    shmem.barrier()
    dtypes = [np.dtype([(f"field{pe}", ">i2"), ("time", "M8[s]")]) for pe in range(2)]
    request = shmem.isend(np.ones(LONG, dtypes[my_pe]), peer, tag=my_pe)
    shmem.send_object("text", my_pe, tag=8, team=backwards)
    assert shmem.probe() == shmem.iprobe(peer, peer) == (peer, peer, dtypes[peer], LONG)
    assert shmem.probe(team=backwards) == (my_pe, 8, object, 1)
    assert shmem.iprobe(my_pe) is None and shmem.iprobe(tag=8) is None
    message = shmem.probe(peer)
    target = np.zeros(message.count, message.dtype)
    shmem.recv(target, message.pe, message.tag)
    assert (target[f"field{peer}"] == 1).all() and shmem.iprobe() is None
    assert shmem.recv_object(team=backwards) == "text"
    request.wait()


@pytest.mark.pes(2)
def test_send_object_of_any_size_delivers_independent_copy():
    array = make_data(0, 4 * LONG)
    objects = [
        None,
        {"step": 1, "loss": np.float32(0.5), "shape": np.arange(6).reshape(2, 3)},
        b"x" * (1 << 20),
        list(range(LONG)),
        array,
        [array.reshape(-1, 8).T, array[::2], array[:5000], bytearray(70_000), np.zeros((0, 2))],
    ]
    for tag, expected in enumerate(objects):
        if shmem.my_pe() == 0:
            shmem.send_object(expected, 1, tag)
        else:
            actual = shmem.recv_object(*[(), (0, tag)][tag % 2])
            assert type(actual) is type(expected)
            np.testing.assert_equal(actual, expected)

    initial_hits = process.message_hits
    tracemalloc.start()
    try:
        received = shmem.send_object(array, 1) if shmem.my_pe() == 0 else shmem.recv_object()
        assert tracemalloc.get_traced_memory()[1] < array.nbytes // 8
    finally:
        tracemalloc.stop()
    assert process.message_hits == initial_hits + 1
    assert received is None or (received.flags.writeable and np.array_equal(received, array))


@pytest.mark.pes(1)
def test_object_messages_with_invalid_arguments_send_nothing():
    for error, call, arguments in [
        (TypeError, shmem.send_object, (lambda: 0, 0)),
        (TypeError, shmem.send_object, (1, None)),
        (TypeError, shmem.send_object, (1, 0, None)),
        (ValueError, shmem.send_object, (1, 1)),
        (ValueError, shmem.recv_object, (0, -1)),
        (ValueError, shmem.probe, (-2,)),
    ]:
        with pytest.raises(error):
            call(*arguments)
    assert shmem.iprobe() is None
    shmem.send(np.frombuffer(pickle.dumps(1), np.uint8), 0)
    with pytest.raises(shmem.MismatchError, match=r"elements of uint8 .* a Python object"):
        shmem.recv_object()


@pytest.mark.pes(2)
def test_deadlock_of_recv_names_queued_tags():
    peer = 1 - shmem.my_pe()
    for tag in (3, 3, 4):
        shmem.send(np.zeros(1), peer, tag)
    queued = r"recv\(tag=7\) \[queued: tag 3 from PE 1, tag 4 from PE 1\]"
    with pytest.raises(shmem.DeadlockError, match=queued):
        shmem.recv(np.zeros(1), peer, tag=7)


@pytest.mark.pes(1)
def test_compiled_pickler_round_trips_plain_objects_and_leaves_others():
    shmem.init()
    integers = [
        sign * (1 << bits) + step for bits in (0, 8, 31, 62) for sign in (1, -1) for step in (-1, 0)
    ]
    arrays = [np.arange(6).astype(code).reshape(3, 2) for code in "?bHiQefdgFD"]
    plain = [
        (integers, None, True, False, -0.0, 1e300, "", "\xe9\U0001f600", b"\0", (), [], {}),
        {(1, "key"): [np.float64(0.1), np.int64(-7), np.zeros((300, 0)), np.array(1.5), arrays]},
        b"x" * 32_000,
    ]
    for expected in plain:
        frame = dispatch.pickle_plain_object(expected)
        for load in (pickle.loads, dispatch.unpickle_plain_object):
            assert repr(load(frame)) == repr(expected)
    shared, cycle, deep = ([],), [], []
    cycle.append(cycle)
    for _ in range(100):
        deep = [deep]
    unusual_arrays = np.ones(3, ">i4"), np.ones(4)[::2], np.ones(2, "M8[s]"), np.ones(2, object)
    too_long = (
        [0.5] * 4000,
        ["x" * 33_000] * 2,
        np.ones(40_000),
        [[[1 << 40] * 20] for _ in range(200)],
    )
    for value in (
        [shared, shared],
        cycle,
        deep,
        1 << 63,
        "\ud800",
        {1},
        *unusual_arrays,
        *too_long,
    ):
        assert dispatch.pickle_plain_object(value) is None


@pytest.mark.pes(1)
def test_compiled_pickler_refers_to_long_data_and_unpickler_copies_only_arrays():
    shmem.init()
    data, values = bytes(range(256)) * 200, np.arange(9000.0).reshape(3, -1)
    parts = dispatch.pickle_plain_object({"data": data, "values": values, "last": 1})
    assert len(parts) == 5 and parts[1] is data and np.shares_memory(parts[3], values)
    joined = b"".join(parts)
    for loaded in (pickle.loads(joined), *map(dispatch.unpickle_plain_object, (joined, parts))):
        assert loaded["data"] == data and loaded["last"] == 1
        np.testing.assert_array_equal(loaded["values"], values, strict=True)
        assert loaded["values"].flags.writeable and not np.shares_memory(loaded["values"], values)
    for invalid in ([], parts[:2], parts[:4], [*parts[:3], parts[3][1:], parts[4]]):
        assert dispatch.unpickle_plain_object(invalid) is None
    assert dispatch.pickle_plain_object([data, data]) is None  # pickle's memo sends it once


def make_long_objects(pe, nbytes):
    data = np.random.default_rng([pe, nbytes]).bytes(nbytes)
    values = np.frombuffer(data[: nbytes // 2 * 2], np.int16).copy()
    return [data, [pe, data, values, None], (values, data[1:], {pe}), None, "\xe9" + data.hex()]


@pytest.mark.pes(3)
@pytest.mark.parametrize("nbytes", [8191, 20_000, 32_760, 32_769, 131_072, 262_100, 300_001])
def test_objects_with_long_data_arrive_whole_in_messages_and_collectives(nbytes):
    pe = shmem.my_pe()
    for values in zip(*(make_long_objects(sender, nbytes) for sender in range(3)), strict=True):
        for _ in range(2):  # the second call takes the fast path
            np.testing.assert_equal(shmem.broadcast_object(values[pe], 1), values[1])
            np.testing.assert_equal(shmem.allgather_object(values[pe]), values)
            np.testing.assert_equal(shmem.alltoall_object([values[pe]] * 3), values)
            if pe == 0:
                shmem.send_object(values[0], 2)
            elif pe == 2:
                np.testing.assert_equal(shmem.recv_object(), values[0])


@pytest.mark.pes(1)
def test_compiled_unpickler_agrees_with_pickle_or_falls_back_for_corrupt_frames():
    shmem.init()
    value = {"a": [1, -300, 1 << 40, 0.5, (None, True, b"xy")], 2: [np.int64(3), np.float64(4)]}
    frame, rng = dispatch.pickle_plain_object(value), np.random.default_rng(0)
    for size in range(len(frame)):
        assert dispatch.unpickle_plain_object(frame[:size]) is None
    loaded_count = 0
    for _ in range(3000):
        corrupt = bytearray(frame)
        corrupt[rng.integers(len(frame))] = frame[rng.integers(len(frame))]
        if (loaded := dispatch.unpickle_plain_object(bytes(corrupt))) is not None:
            assert repr(loaded) == repr(pickle.loads(corrupt))
            loaded_count += 1
    assert 100 < loaded_count < 2900
    long_list = [*range(2000), list(range(2000))]
    for frame in (pickle.dumps(value), dispatch.pickle_plain_object(long_list)):
        assert dispatch.unpickle_plain_object(frame) is None


@pytest.mark.pes(1)
def test_arrays_and_scalars_in_objects_keep_type_order_and_bits():
    matrix, nan = np.arange(120_000.0).reshape(300, 400), np.uint32(0x7F800001).view(np.float32)
    arrays = matrix.T, matrix[:4, :5].copy().T, matrix[::2, 1], np.broadcast_to(np.int8(3), (2, 3))
    arrays += (matrix.reshape(2, 3, -1).transpose(1, 0, 2),)
    scalars = [np.dtype(code).type(1.1) for code in "?bHiQqefdgFDG"]
    for value in (*arrays, *scalars, nan, np.uint64(2**64 - 1)):
        (received,), expected = shmem.allgather_object(value), pickle.loads(pickle.dumps(value, 5))
        assert (received.dtype, received.shape) == (value.dtype, value.shape)
        assert isinstance(received, np.ndarray) == isinstance(value, np.ndarray)
        assert received.tobytes() == value.tobytes() and not np.shares_memory(received, matrix)
        assert received.strides == expected.strides
        assert received.flags.owndata >= expected.flags.owndata
        assert received.flags.writeable == expected.flags.writeable


@pytest.mark.pes(1)
def test_compiled_unpickler_reads_nothing_outside_its_frame():
    shmem.allgather_object(None)  # loads the library
    frame, size = dispatch.pickle_plain_object([1, "a", 2.5]), mmap.PAGESIZE
    pages = mmap.mmap(-1, 3 * size)
    middle = np.frombuffer(pages, np.uint8).ctypes.data + size
    for guard in (middle - size, middle + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), size, 0) == 0
    unpickle = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p)(process.unpickle_frame)
    for address in (middle, middle + size - len(frame)):
        ctypes.memmove(address, frame, len(frame))
        assert unpickle(np.array([0, address, len(frame)]).tobytes()) == [1, "a", 2.5]


@pytest.mark.pes(1)
def test_reducer_registered_between_calls_is_used(monkeypatch):
    assert shmem.allgather_object(range(3)) == [range(3)]
    monkeypatch.setitem(copyreg.dispatch_table, range, lambda value: (list, (tuple(value),)))
    assert shmem.allgather_object(range(3)) == [[0, 1, 2]]
