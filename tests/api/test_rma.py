import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from openshmem_paths import both_paths, both_paths_with_fallback, local_pes

import shmem

pytestmark = pytest.mark.multi_host(2, 3)

VIEWS = [
    lambda a: a[:12],
    lambda a: a[3:30],
    lambda a: a[1::3],
    lambda a: a[::-4],
    lambda a: a.reshape(6, 8)[:3, 1:5],
    lambda a: a.reshape(6, 8)[::-1, ::2],
]


def data(pe, length=48, dtype="int32"):
    return (np.arange(length) + 50 * pe + 1).astype(dtype)


@pytest.mark.pes(1, 3)
@both_paths
def test_put_and_get_of_any_dtype_preserve_tail():
    pe, left, right = local_pes()
    for dtype in ("bool", "uint8", "float16", ">i4", "int64", "clongdouble", "S3", "i2,f8"):
        for length in (0, 1, 3, 70_000):
            remote, local = shmem.zeros(length + 2, dtype), np.zeros(length + 1, dtype)
            shmem.put(remote, data(pe, length, dtype), right)
            shmem.barrier_all()
            assert_array_equal(remote[:length], data(left, length, dtype))
            assert not any(remote[length:].tobytes())
            shmem.get_nbi(local, remote, right, size=length)
            assert_array_equal(local[:length], data(pe, length, dtype))
            shmem.free(remote)


@pytest.mark.pes(2)
@both_paths
def test_put_and_get_of_views_pair_in_logical_order_and_preserve_gaps():
    pe, _, other = local_pes()
    remote = shmem.empty(48, "int32")
    for to, of, size in itertools.product(VIEWS, VIEWS, (0, 5, 12)):
        expected = np.full(48, -1, "int32")
        to(expected).flat[:size] = of(data(other)).flat[:size]
        remote[:] = -1
        shmem.barrier_all()
        shmem.put(to(remote), of(data(pe)), other, size)
        shmem.barrier_all()
        assert_array_equal(remote, expected)
        remote[:], local = data(pe), np.full(48, -1, "int32")
        shmem.barrier_all()
        shmem.get(to(local), of(remote), other, size)
        shmem.barrier_all()
        assert_array_equal(local, expected)


@pytest.mark.pes(1)
@both_paths
def test_put_to_self_with_overlap_is_correct():
    array = shmem.empty(48, "int32")
    for to, of in itertools.product([*VIEWS, lambda a: a[::2]], repeat=2):
        array[:], expected = data(0), data(0)
        to(expected).flat[:12] = of(data(0)).flat[:12]
        shmem.put(to(array), of(array), 0, 12)
        assert_array_equal(array, expected)


@pytest.mark.pes(2)
@both_paths
def test_iput_and_iget_without_size_infer_it():
    pe, _, other = local_pes()
    for tst, sst, size, count in [(1, 1, None, 7), (3, 2, None, 4), (2, 5, None, 2), (4, 1, 2, 2)]:
        expected = np.zeros(10, "int32")
        expected[::tst][:count] = data(other, 7)[::sst][:count]
        target, source = shmem.zeros(10, "int32"), shmem.array(data(pe, 7))
        local = np.zeros(10, "int32")
        shmem.iput(target, source, other, tst, sst, size)
        shmem.iget(local, source, other, tst, sst, size)
        shmem.barrier_all()
        assert target.tolist() == local.tolist() == expected.tolist()


@pytest.mark.pes(2)
@both_paths
def test_p_and_g_transfer_scalars():
    other = 1 - shmem.my_pe()
    for dtype, value in [
        ("int8", -128),
        ("uint64", 2**64 - 1),
        ("float32", 0.5),
        ("float16", 3),
        ("complex128", 1 - 2j),
        ("bool", True),
    ]:
        element = shmem.zeros((), dtype)
        shmem.p(element, value, other)
        shmem.barrier_all()
        assert element == value == shmem.g(element, other)
        assert type(shmem.g(element, other)) is type(element.item())


@pytest.mark.pes(2)
@both_paths_with_fallback
def test_put_and_get_in_fortran_order_are_correct():
    pe, _, other = local_pes()
    target = shmem.zeros((6, 8), "int32", order="F")
    source = np.asfortranarray(data(pe).reshape(6, 8))
    for bad, size in [
        (source.copy("C"), None),
        (source, 5),
        (source.reshape(8, 6, order="F"), None),
    ]:
        with pytest.raises(ValueError, match="Fortran"):
            shmem.put(target, bad, other, size)
    shmem.put(target, source, other)
    shmem.barrier_all()
    assert_array_equal(target, data(other).reshape(6, 8))


@pytest.mark.pes(2)
@both_paths_with_fallback
@pytest.mark.single_host("accesses a peer through shared memory")
def test_rma_with_invalid_arguments_writes_nothing():
    other = 1 - shmem.my_pe()
    stale = shmem.zeros(4)
    shmem.free(stale)
    array, ones = shmem.zeros(4), np.ones(4)
    read_only = array.view()
    read_only.flags.writeable = False
    for error, message, arguments in [
        (ValueError, "not in the symmetric heap", (np.zeros(4), ones, other)),
        (ValueError, "freed", (stale, ones, other)),
        (ValueError, "freed", (stale[::2], ones[:2], other)),
        (ValueError, "freed", (array, stale, other)),
        (ValueError, "view of PE", (shmem.ptr(array, other), ones, other)),
        (ValueError, "read-only", (read_only, ones, other)),
        (ValueError, "from 0 to 1", (array, ones, 2)),
        (ValueError, "from 0 to 1", (array, ones, -1)),
        (ValueError, "from 0 to 1", (array, ones, 2**64)),
        (ValueError, "has 4 elements but needs 5", (array, np.ones(5), other)),
        (ValueError, "has 2 elements but needs 3", (array, ones[:2], other, 3)),
        (ValueError, "size", (array, ones, other, -1)),
        (TypeError, "integer", (array, ones, 1.0)),
        (TypeError, "integer", (array, ones, None)),
        (TypeError, "float32", (array, np.ones(4, "float32"), other)),
        (TypeError, "NumPy array", (array, [1.0] * 4, other)),
    ]:
        with pytest.raises(error, match=message):
            shmem.put(*arguments)
    with pytest.raises(ValueError, match="not in the symmetric heap"):
        shmem.get(array, ones, other)
    with pytest.raises(ValueError, match="needs 5"):
        shmem.iput(array, ones, other, 2, 1, 3)
    with pytest.raises(ValueError, match="tst"):
        shmem.iput(array, ones, other, 0)
    with pytest.raises(ValueError, match="reaches outside"):
        shmem.put(np.lib.stride_tricks.as_strided(array, (500,)), np.ones(500), other)
    shmem.barrier_all()
    assert not array.any()


@pytest.mark.pes(3)
def test_rma_on_stream_and_in_graph_is_correct():
    pe, left, right = local_pes()
    receive_buffer, signal, send_buffer, readback = (
        shmem.zeros(8),
        shmem.new_signal(),
        np.zeros(4),
        np.zeros(8),
    )

    def exchange_values(stream):
        shmem.put_signal(
            receive_buffer[::2], send_buffer, right, signal, 1, shmem.SIGNAL_SET, stream=stream
        )
        shmem.p(receive_buffer[1:2], pe, right, stream=stream)
        shmem.signal_wait_until(signal, "==", 1, stream=stream)
        shmem.signal_op(signal, 0, shmem.SIGNAL_SET, pe, stream=stream)
        shmem.quiet(stream=stream)
        shmem.barrier_all(stream)
        shmem.get(readback, receive_buffer, right, stream=stream)
        shmem.barrier_all(stream)

    with shmem.capture() as graph:
        exchange_values(None)
        with pytest.raises(shmem.CaptureError):
            shmem.g(signal, right)
    assert not readback.any()
    for iteration in range(1, 7):
        send_buffer[:] = data(pe, 4) * iteration
        with shmem.Stream() as stream:
            exchange_values(stream) if iteration % 2 else graph.replay(stream=stream)
        assert_array_equal(readback[::2], send_buffer)
        assert_array_equal(receive_buffer[::2], data(left, 4) * iteration)
        assert readback[1] == pe
        shmem.barrier_all()


@pytest.mark.pes(2)
@both_paths
def test_put_during_capture_on_peer_is_no_stray_write():
    array, started = shmem.zeros(1), shmem.zeros(1, int)
    if shmem.my_pe() == 0:
        with shmem.capture():
            shmem.copy(np.zeros(1), array)
            started[0] = 1
            while not array[0]:
                pass
    else:
        while not shmem.g(started, 0):
            pass
        shmem.put(array, np.full(1, 5.0), 0)
    assert shmem.g(array, 0) == 5
