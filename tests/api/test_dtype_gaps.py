"""Bytes of a record that belong to no field stay untouched. test_differential.py covers more."""

import numpy as np
import pytest

import shmem
from shmem.memory.dtype_gaps import has_gaps, split_at_gaps, view_without_gaps

pytestmark = pytest.mark.multi_host(2)

RECORD = np.dtype([("x", "f8"), ("id", "i8"), ("y", "f8")])
PADDED = np.dtype([("flag", "i1"), ("value", "i4")], align=True)


@pytest.mark.parametrize(
    ("dtype", "expected_mask"),
    [
        ("i2", "11"),
        ([("a", "i1"), ("b", "i2", (2,))], "11111"),
        (PADDED, "10001111"),
        ([("a", "i1"), ("pairs", PADDED, (2,))], "1" + "10001111" * 2),
        ({"names": ["a", "b"], "formats": ["i1", "i2"], "offsets": [2, 0]}, "111"),
        ({"names": ["a", "b"], "formats": ["i2", "i1"], "offsets": [1, 1], "itemsize": 4}, "0110"),
        ({"names": [], "formats": [], "itemsize": 2}, "00"),
    ],
)
def test_split_at_gaps_any_layout_covers_exactly_the_fields(dtype, expected_mask):
    memory = np.zeros(len(expected_mask), np.uint8)
    for part in split_at_gaps(memory.view(dtype)):
        part.view(np.uint8).fill(1)
    assert "".join(map(str, memory)) == expected_mask
    assert has_gaps(np.dtype(dtype)) == ("0" in expected_mask)


def test_view_without_gaps_different_layouts_keep_different_dtypes():
    records = np.zeros(2, RECORD)
    dtypes = [view_without_gaps(records[names]).dtype for names in (["x", "y"], ["x", "id"])]
    assert dtypes[0] != dtypes[1]
    assert not any(map(has_gaps, dtypes))


@pytest.mark.pes(2)
def test_field_transfers_repeated_keep_other_fields():
    pe, peer = shmem.my_pe(), 1 - shmem.my_pe()
    records, values = shmem.zeros(4, RECORD), shmem.zeros(4, RECORD)
    values["x"], values["id"] = 1 + pe, -1
    target, source = records[["x", "y"]], values[["x", "y"]]

    def exchange_requests():
        for request in [shmem.irecv(target, peer), shmem.isend(source, peer)]:
            request.wait()

    def write_batch():
        with shmem.CommQueue() as queue:
            ids = (records[["id"]], np.full(4, 7, RECORD)[["id"]], peer)
            queue.batch_write([(target, source, peer), ids], commit=True).wait()

    peer_records, both = [1 + peer] * 4, [1, 1, 2, 2]
    calls = [
        (exchange_requests, peer_records),
        (write_batch, peer_records),
        (lambda: shmem.iput(target, source, peer, 2, 1, 2), [1 + peer, 0] * 2),
        (lambda: shmem.p(target[:1], (5, 6), peer), [5, 0, 0, 0]),
        (lambda: shmem.collect(target, source[:2]), both),
        (lambda: shmem.alltoallv(target, source, [2, 2]), both),
    ]
    for call, expected in calls * 2:
        records["x"], records["id"] = 0, 7
        shmem.barrier_all()
        call()
        shmem.barrier_all()
        assert (records["x"].tolist(), records["id"].tolist()) == (expected, [7] * 4)


@pytest.mark.pes(2)
def test_broadcast_large_fortran_order_records_keeps_other_fields():
    records, values = np.full((64, 64), 7, RECORD, "F"), np.full((64, 64), 1, RECORD, "F")
    shmem.broadcast(records[["x", "y"]], values[["x", "y"]], 0)
    assert (records == np.array((1, 7, 1), RECORD)).all()


@pytest.mark.pes(1)
def test_zeros_reused_memory_clears_padding():
    shmem.free(shmem.full(64, 255, np.uint8))
    shmem.free(shmem.full(64, 255, np.uint8))
    assert not shmem.zeros(8, PADDED).view(np.uint8).any()


@pytest.mark.pes(1, timeout=60)
def test_zeros_huge_count_of_empty_records_returns():
    array = shmem.zeros(2**62, dtype=[])
    shmem.copy(array, array)
    assert (array.shape, array.nbytes) == ((2**62,), 0)
