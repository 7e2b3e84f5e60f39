"""Many unmatched messages, and large ones: they complete, and buffering stays bounded."""

import ctypes
import tracemalloc

import numpy as np
import pytest

import shmem
from shmem.abi.p2p import INITIAL_BUCKET_COUNT, MAX_EAGER_BYTES, MAX_UNEXPECTED_BYTES

pytestmark = pytest.mark.multi_host(2)


class MallocInfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def get_malloc_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counters = mallinfo2().counters
    return counters[4] + counters[7]  # hblkhd and uordblks


@pytest.mark.pes(2)
def test_isend_beyond_buffer_limit_received_in_reverse_completes_in_bounded_memory():
    message_count, length = 3 * MAX_UNEXPECTED_BYTES // MAX_EAGER_BYTES, MAX_EAGER_BYTES // 8
    values = np.arange(message_count + length)
    lengths = [0 if tag % 100 == 99 else length for tag in range(message_count)]
    target = np.empty(length, int)
    if shmem.my_pe() == 0:
        requests = [shmem.isend(values[tag:][:count], 1, tag) for tag, count in enumerate(lengths)]
        for request in requests:
            request.wait()
    else:
        initial_bytes = get_malloc_bytes()
        for tag, count in reversed(list(enumerate(lengths))):
            target[:] = -1
            assert shmem.recv(target, 0, tag) == count
            assert np.array_equal(target[:count], values[tag:][:count])
            if tag == message_count - 1:
                assert get_malloc_bytes() - initial_bytes < 2.25 * MAX_UNEXPECTED_BYTES
    # Once the backlog is drained, an eager send again returns without its receiver.
    shmem.barrier_all()
    shmem.send(values[:1], 1 - shmem.my_pe())
    shmem.barrier_all()
    assert shmem.recv(target, 1 - shmem.my_pe()) == 1


@pytest.mark.pes(2)
@pytest.mark.parametrize("receives_first", [False, True], ids=["unexpected", "posted"])
def test_tag_matching_while_table_grows_keeps_order_within_tag(receives_first):
    tag_count = INITIAL_BUCKET_COUNT
    expected = np.arange(2 * tag_count).reshape(2, tag_count, 1)
    target = np.full_like(expected, -1)
    if shmem.my_pe() == 0:
        if receives_first:
            shmem.barrier_all()
        for repeat, tag in np.ndindex(2, tag_count):
            shmem.send(expected[repeat, tag], 1, tag)
        shmem.send(expected[0, 0], 1, tag_count)
        return
    if not receives_first:
        shmem.recv(target[0, 0], 0, tag_count)
    requests = [
        shmem.irecv(target[repeat, tag], 0, tag)
        for tag in reversed(range(tag_count))
        for repeat in range(2)
    ]
    if receives_first:
        shmem.barrier_all()
        shmem.recv(np.empty(1, int), 0, tag_count)
    for request in requests:
        request.wait()
    assert np.array_equal(target, expected)


@pytest.mark.pes(2)
def test_tag_matching_with_wildcard_and_named_receives_takes_oldest():
    my_pe = shmem.my_pe()
    peer, targets, unused = 1 - my_pe, np.full((6, 1), -1), np.empty(1, int)
    senders = [None, peer, peer, None, peer, None]
    requests = [shmem.irecv(target, pe) for target, pe in zip(targets, senders, strict=True)]
    shmem.barrier_all()
    for value in range(6):
        shmem.send(np.array([value]), peer)
    for request in requests:
        request.wait()
    assert targets.ravel().tolist() == list(range(6))

    shmem.barrier_all()
    for value, pe in enumerate([peer, my_pe, peer, my_pe]):
        shmem.send(np.array([value]), pe)
        shmem.sendrecv(unused, unused, pe, pe, 1, 1)  # so the message before is now buffered
        shmem.barrier_all()
    for target, pe in zip(targets, [None, peer, None, None], strict=False):
        shmem.recv(target, pe)
    assert targets[:4].ravel().tolist() == [0, 2, 1, 3]


@pytest.mark.pes(2)
def test_sendrecv_large_message_allocates_no_copy():
    pe, length = shmem.my_pe(), 3_000_001  # several fragments between hosts, and a remainder
    source, target = np.arange(length) + pe, np.full(length + 1, -1)
    shmem.sendrecv(target[:1], source[:1], 1 - pe, 1 - pe)  # loads the libraries
    tracemalloc.start()
    try:
        assert shmem.sendrecv(target, source, 1 - pe, 1 - pe) == length
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < source.nbytes // 8
    assert np.array_equal(target[:-1], np.arange(length) + 1 - pe) and target[-1] == -1
