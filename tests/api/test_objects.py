"""Collectives on Python objects."""

import threading

import numpy as np
import pytest
from collective_cases import get_tuning, make_values

import shmem
from shmem.abi.state import process

pytestmark = pytest.mark.multi_host(3)


@pytest.mark.pes(1, 3)
def test_broadcast_object_from_each_root_is_correct():
    pe = shmem.my_pe()
    for root in range(shmem.n_pes()):
        for item in (
            None,
            {"root": root},
            make_values("uint8", get_tuning().tile + 1, root).tobytes(),
        ):
            actual = shmem.broadcast_object(item if pe == root else threading.Lock(), root)
            assert actual == item
            assert pe != root or actual is item


@pytest.mark.pes(1, 3)
def test_allgather_object_with_different_sizes_is_correct():
    objects = [
        make_values("int16", pe * get_tuning().tile // 2, pe).copy() for pe in range(shmem.n_pes())
    ]
    actual = shmem.allgather_object(objects[shmem.my_pe()])
    for copy, item in zip(actual, objects, strict=True):
        assert np.array_equal(copy, item) and copy.flags.writeable and copy is not item


@pytest.mark.pes(3)
def test_object_collectives_on_team_and_after_stream_are_correct():
    team, stream, seen = shmem.Team.from_pes([2, 0]), shmem.Stream(), []
    if team:
        shmem.host_call(seen.append, shmem.my_pe(), stream=stream)
        assert shmem.allgather_object(seen, team, stream) == [[2], [0]]
        assert shmem.broadcast_object(shmem.my_pe(), 0, team) == 2


@pytest.mark.pes(2)
def test_object_collectives_with_invalid_arguments_raise():
    for item in (threading.Lock(), lambda: None):
        with pytest.raises(TypeError, match="pickle"):
            shmem.allgather_object(item)
    with pytest.raises(ValueError, match="root"):
        shmem.broadcast_object(1, 2)
    with pytest.raises(ValueError, match="one entry for each of 2 PEs"):
        shmem.alltoall_object([1])
    with pytest.raises(TypeError, match="sequence"):
        shmem.scatter_object(None, shmem.my_pe())
    with shmem.capture(), pytest.raises(shmem.CaptureError):
        shmem.allgather_object(1)
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1]
    hits = process.frame_hits
    assert shmem.allgather_object(None) == [None, None] and process.frame_hits == hits + 1


@pytest.mark.pes(2)
def test_broadcast_object_after_pickling_error_raises_mismatch():
    if shmem.my_pe() == 0:
        with pytest.raises(TypeError):
            shmem.broadcast_object(threading.Lock(), 0)
    with pytest.raises(shmem.MismatchError):
        shmem.broadcast_object("the next one", 0)


def make_objects(pe):
    read_only = make_values("int32", 20_000, pe).copy()
    read_only.flags.writeable = False
    matrix = np.asfortranarray(make_values("float64", 30_000, pe).reshape(100, 300))
    tile = get_tuning().tile
    texts = [str(pe) * (size + pe) for size in (15, 5000, tile - 20, 2 * tile)]
    return [*texts, [read_only, pe, matrix, read_only[:9], matrix[::2]], bytearray(70_000)]


@pytest.mark.pes(1, 3)
def test_object_collectives_around_thresholds_and_with_large_buffers_are_correct():
    my_pe, n = shmem.my_pe(), shmem.n_pes()
    objects = [make_objects(pe) for pe in range(n)]
    for index in range(len(objects[0])):
        mixed = [own[(index + 4 * pe) % len(own)] for pe, own in enumerate(objects)]
        np.testing.assert_equal(shmem.allgather_object(mixed[my_pe]), mixed)
        root = index % n
        np.testing.assert_equal(shmem.broadcast_object(mixed[my_pe], root), mixed[root])
        gathered = shmem.gather_object(mixed[my_pe], root)
        np.testing.assert_equal(gathered, mixed if my_pe == root else None)
        scattered = shmem.scatter_object(mixed if my_pe == root else None, root)
        np.testing.assert_equal(scattered, mixed[my_pe])
        received = shmem.alltoall_object([(my_pe, item) for item in mixed])
        np.testing.assert_equal(received, [(pe, mixed[my_pe]) for pe in range(n)])
    read_only, _, matrix, _, _ = shmem.allgather_object(objects[my_pe][-2])[my_pe]
    assert not read_only.flags.writeable and matrix.flags.writeable and matrix.flags.f_contiguous
    assert not np.shares_memory(matrix, objects[my_pe][-2][2])


@pytest.mark.pes(3)
def test_allreduce_value_promotes_types_and_keeps_python_integers_exact():
    half, nan = np.float16, float("nan")
    for values, op, expected in [
        ([1, 2, 4], "sum", 7),
        ([2**70, 2**70, 3], "PROD", 3 * 2**140),
        ([-1, -2, -4], "avg", -3),
        ([0, 0.5, 2], "max", 2.0),
        ([1.0, nan, 0.0], "min", nan),
        ([6, 3, 7], "and", 2),
        ([True, False, True], "sum", True),
        ([True, True, 2], "sum", 4),
        ([1j, 2, 0.5], "sum", 2.5 + 1j),
        ([np.float32(1.5), 0, 3.0], "avg", np.float32(1.5)),
        ([np.int8(100), np.array(100, "int8"), np.int8(1)], "sum", np.int8(-55)),
        ([half(2048), half(1), half(1)], "sum", half(2050)),
    ]:
        actual = shmem.allreduce_value(values[shmem.my_pe()], op)
        assert type(actual) is type(expected)
        np.testing.assert_equal(actual, expected)
    for value, op in [
        ("1", "sum"),
        (np.ones(2), "sum"),
        (1.0, "xor"),
        (1, None),
        (np.str_(), "max"),
    ]:
        with pytest.raises(TypeError):
            shmem.allreduce_value(value, op)
    shmem.barrier_all()
    with pytest.raises(shmem.MismatchError, match=r"allreduce_value\(op=sum\)"):
        shmem.allreduce_value(1, "max" if shmem.my_pe() else "sum")


@pytest.mark.pes(2)
def test_allgather_object_preserves_types_and_shared_references():
    shared, cycle = [], []
    cycle.append(cycle)
    values = [{"a": (1, 2.5, None), 2**80: [True, b"\0", "\ud800"], (): ()}, bytearray(3), {1}]
    for _ in range(2):
        for value in (*values, StopIteration, np.float64(2), "", list(range(64))):
            assert repr(shmem.allgather_object(value)) == repr([value] * 2)
        assert all(a is b for a, b in shmem.allgather_object([shared, shared]))
        assert all(each[0] is each for each in shmem.allgather_object(cycle))
