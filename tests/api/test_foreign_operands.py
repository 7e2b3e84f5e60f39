"""Operands that are not NumPy arrays: buffers, DLPack tensors, torch tensors and NumPy scalars."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
from openshmem_paths import count_hits, local_pes

import shmem
from shmem import kernels


class DLPackExporter:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class LegacyDLPackExporter:
    def __init__(self, values):
        self._values, self.__dlpack_device__ = values, values.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self._values.__dlpack__()


def make_mapping(values):
    mapping = mmap.mmap(-1, values.nbytes)
    mapping.write(values.tobytes())
    return mapping


# The dtype, and a function that copies an array of it into a writeable object.
CONTAINERS = [
    ("u1", bytearray),
    ("i8", lambda values: array.array("q", values)),
    ("f4", lambda values: array.array("f", values)),
    ("f8", lambda values: (ctypes.c_double * len(values))(*values)),
    ("i2", lambda values: memoryview(bytearray(values)).cast("h")),
    ("c16", lambda values: memoryview(values.copy())),
    ("i4", lambda values: DLPackExporter(values.copy())),
]


def get_values(pe, dtype):
    return (np.arange(6) + 10 * pe + 1).astype(dtype)


def check_calls(dtype, wrap, to_list):
    """Check results on the slow path, and then that the same calls take the fast paths."""
    my_pe, left, right = local_pes()
    symmetric = shmem.array(get_values(my_pe, dtype))
    source = wrap(get_values(my_pe, dtype))
    total = sum(get_values(pe, dtype) for pe in range(shmem.n_pes()))
    counts = [6 // shmem.n_pes()] * shmem.n_pes()
    block = slice(counts[0] * my_pe, counts[0] * (my_pe + 1))
    exchanged = np.concat([get_values(pe, dtype)[block] for pe in range(shmem.n_pes())])

    def exchange_requests(target):
        requests = shmem.irecv(target, left), shmem.isend(source, right)
        for request in requests:
            request.wait()

    def reduce_on_stream(target):
        shmem.allreduce(target, source, stream=stream)
        stream.synchronize()

    stream, from_left = shmem.Stream(), get_values(left, dtype)
    for call, expected, expected_hits in [
        (lambda target: shmem.allreduce(target, source), total, {"collective": 1}),
        (lambda target: shmem.alltoallv(target, source, counts), exchanged, {"alltoallv": 1}),
        (lambda target: shmem.sendrecv(target, source, right, left), from_left, {"message": 1}),
        (lambda target: shmem.get(target, symmetric, left), from_left, {"rma": 1}),
        (exchange_requests, from_left, {"message": 2}),
        (reduce_on_stream, total, {"stream": 1}),
    ]:
        for _ in range(3):
            target = wrap(np.zeros(6, dtype))
            with count_hits() as hits:
                call(target)
            assert to_list(target) == expected.tolist()
        if shmem.TEAM_SHARED.n_pes() == shmem.n_pes():
            assert hits == expected_hits
    shmem.free(symmetric)


@pytest.mark.pes(2)
def test_buffers_and_dlpack_take_the_fast_paths():
    for dtype, wrap in CONTAINERS:
        check_calls(dtype, wrap, lambda value: shmem.as_array(value).tolist())


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
def test_read_only_operands_are_sources_only():
    my_pe, left, right = local_pes()
    for make in (
        lambda pe: bytes([pe + 1]),
        lambda pe: np.uint8(pe + 1),
        lambda pe: memoryview(bytearray([pe + 1])).toreadonly(),
        lambda pe: LegacyDLPackExporter(np.array([pe + 1], "u1")),
    ):
        inbox = shmem.zeros(1, "u1")
        for _ in range(3):
            gathered, received = np.zeros(2, "u1"), np.zeros(1, "u1")
            with count_hits() as hits:
                shmem.allgather(gathered, make(my_pe))
                shmem.sendrecv(received, make(my_pe), right, left)
                shmem.put(inbox, make(my_pe), right)
            shmem.barrier_all()
            assert (gathered.tolist(), received[0], inbox[0]) == ([1, 2], left + 1, left + 1)
            target = make(7)
            error_type = TypeError if isinstance(target, np.generic) else ValueError
            for call in (shmem.allreduce, shmem.copy, lambda *pair: shmem.get(*pair, 0)):
                with pytest.raises(error_type, match=r"target .*read-only"):
                    call(target, inbox)
            with pytest.raises(error_type, match=r"target .*read-only"):
                shmem.recv(target, left)
            assert shmem.as_array(target).item() == 8
        if shmem.TEAM_SHARED.n_pes() == 2:
            assert hits == {"collective": 1, "message": 1, "rma": 1}
        shmem.free(inbox)


@pytest.mark.pes(1)
def test_views_keep_strides_and_reject_invalid_memory():
    for _ in range(3):
        data, target = bytearray(range(8)), bytearray(8)
        shmem.copy(memoryview(target)[::-2], memoryview(data)[:4])
        assert list(target) == [0, 3, 0, 2, 0, 1, 0, 0]
        shmem.copy(memoryview(data)[2:], memoryview(data)[:6])
        assert list(data) == [0, 1, 0, 1, 2, 3, 4, 5]
        shmem.copy(bytearray(), b"")
        mapping = make_mapping(np.arange(3, dtype="u1"))
        shmem.copy(mapping, b"ab")
        assert mapping[:] == b"ab\2"
        mapping.close()  # raises if a view remains
        with pytest.raises(ValueError, match="source is a mmap that cannot be viewed"):
            shmem.copy(target, mapping)
        with pytest.raises(TypeError, match="holds Python objects"):
            shmem.copy(np.empty(1), (ctypes.py_object * 1)(1))
        memory = shmem.alloc(4)
        shmem.put(memory, b"abcd", 0)
        assert memory == b"abcd"
        shmem.free(memory)
        with pytest.raises(ValueError, match="was freed"):
            shmem.put(memory, b"abcd", 0)
    exporter = DLPackExporter(np.ones(1))
    exporter.__dlpack_device__ = lambda: (2, 0)
    with pytest.raises(ValueError, match="device type is 2"):
        shmem.copy(np.empty(1), exporter)


@pytest.mark.pes(1)
def test_pending_calls_and_graphs_keep_buffers_in_place():
    for _ in range(3):
        target = array.array("d", [0, 0])
        request = shmem.irecv(target, 0)
        with pytest.raises(BufferError):
            target.append(1)
        shmem.send(np.array([1.0, 2.0]), 0)
        request.wait()
        assert target.tolist() == [1, 2]
    counts, source = array.array("q", [1]), array.array("d", [3, 4])
    with shmem.capture() as graph:
        received = shmem.alltoallv(target, source, counts)
    counts[0] = 2
    graph.replay()
    assert (received.tolist(), shmem.may_overlap(source, memoryview(source))) == ([2], True)
    graph.close()
    with shmem.capture() as graph:
        shmem.allreduce(target, source)
    source[0], reference = 5, weakref.ref(source)
    del source
    gc.collect()
    graph.replay()
    assert reference() is not None
    assert target.tolist() == [5, 4]


@pytest.mark.pes(1)
def test_kernels_and_prepared_handles_take_buffers():
    x, out = array.array("d", [1, 2]), array.array("d", [0, 0])
    for _ in range(3):
        with count_hits() as hits:
            assert kernels.add(x, DLPackExporter(np.array([10.0, 20.0])), out) is out
        assert out.tolist() == [11, 22]
    assert hits == {"elementwise": 1}
    assert kernels.fill(out, 7.0) is out
    assert out.tolist() == [7, 7]
    row, column = (memoryview(x).cast("B").cast("d", shape) for shape in ((1, 2), (2, 1)))
    for multiply in (kernels.matmul, kernels.matmul_allreduce, kernels.allgather_matmul):
        product = DLPackExporter(np.zeros((1, 1)))
        assert multiply(row, column, product) is product
        assert shmem.as_array(product).tolist() == [[5]]
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(out, x, 2)
        handle.commit()
        handle.wait()
    assert out.tolist() == [1, 2]


@pytest.mark.pes(1)
def test_torch_tensors_take_the_fast_paths():
    torch = pytest.importorskip("torch")
    for dtype, torch_dtype in [
        ("f4", torch.float32),
        (shmem.as_array(torch.ones(1).bfloat16()).dtype, torch.bfloat16),
    ]:

        def wrap(values, torch_dtype=torch_dtype):
            return torch.tensor(values.astype("f8"), dtype=torch_dtype)

        check_calls(dtype, wrap, torch.Tensor.tolist)
    exported = shmem.as_array(DLPackExporter(torch.tensor([1.5, -2], dtype=torch.bfloat16)))
    assert (exported.dtype.name, exported.tolist()) == ("bfloat16", [1.5, -2])

    my_pe, left, right = local_pes()
    symmetric = shmem.zeros((2, 3), "f4")
    tensor, parameter = torch.from_numpy(symmetric), torch.ones(3, requires_grad=True)
    for _ in range(3):
        with count_hits() as hits:
            shmem.put(tensor[:, 1], torch.arange(4.0)[::2] + my_pe, right)
        target = torch.zeros(3)
        shmem.allreduce(target, parameter)
        assert (symmetric[:, 1].tolist(), target.tolist()) == ([left, left + 2], [1, 1, 1])
        released = torch.ones(3)
        released.untyped_storage().resize_(0)
        for invalid in (released, torch._neg_view(target), target.to_sparse(), target.to("meta")):
            with pytest.raises(ValueError, match="source is a Tensor that cannot be viewed"):
                shmem.copy(target, invalid)
        with pytest.raises(ValueError, match="target requires grad"):
            shmem.copy(parameter, target)
        target = torch.zeros(3)
        request = shmem.irecv(target, my_pe)
        with pytest.raises(RuntimeError, match="not resizable"):
            target.resize_(100)
        shmem.send(parameter, my_pe)
        request.wait()
    assert hits == {"rma": 1}
    shmem.free(symmetric)
    with pytest.raises(ValueError, match="was freed"):
        shmem.put(tensor, torch.zeros(6), right)
