"""Datatypes and buffer specifications, in one process. The oracle is a list of byte offsets."""

import array
import copy
import pickle
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shmem
from shmem import MPI
from shmem.abi.state import process
from shmem.mpi4py.buffers import get_array, parse_buffer, parse_vector
from shmem.mpi4py.util import dtlib


@st.composite
def draw_datatype(draw, depth=3):
    """Return a datatype, and the offset in memory of each byte of its message."""
    if not depth:
        datatype = draw(st.sampled_from([MPI.BYTE, MPI.SHORT, MPI.DOUBLE]))
        return datatype, list(range(datatype.size))
    base, offsets = draw(draw_datatype(depth - 1))
    blocks = draw(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), max_size=11))
    lengths, starts = [length for length, _ in blocks], [start for _, start in blocks]
    length, stride = draw(st.integers(0, 2)), draw(st.integers(-3, 3))

    def place_blocks(blocks, unit):
        items = [start * unit + i * base.extent for count, start in blocks for i in range(count)]
        return [item + offset for item in items for offset in offsets]

    match draw(st.integers(0, 4)):
        case 0:
            regular = [(length, index * stride) for index in range(3)]
            return base.Create_vector(3, length, stride), place_blocks(regular, base.extent)
        case 1:
            return base.Create_indexed(lengths, starts), place_blocks(blocks, base.extent)
        case 2:
            return base.Create_hindexed(lengths, starts), place_blocks(blocks, 1)
        case 3:
            struct = MPI.Datatype.Create_struct([length, 1], [stride, 40], [base, MPI.INT])
            return struct, [*place_blocks([(length, stride)], 1), 40, 41, 42, 43]
    return base.Create_resized(stride, draw(st.integers(-4, 24))), offsets


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(draw_datatype(), st.integers(0, 2))
def test_pack_and_unpack_follow_the_type_map(drawn, count):
    datatype, item_offsets = drawn
    offsets = [
        index * datatype.extent + offset for index in range(count) for offset in item_offsets
    ]
    origin = -min([0, *offsets])
    memory = np.random.default_rng(0).integers(1, 256, origin + max([0, *offsets]) + 1, np.uint8)
    indices = np.array(offsets, int) + origin
    rebuilt = pickle.loads(pickle.dumps(datatype))
    packed = parse_buffer([memory[origin:], count, rebuilt], writable=False).pack()
    assert packed.tobytes() == memory[indices].tobytes()

    target, expected = np.zeros_like(memory), np.zeros_like(memory)
    parse_buffer([target[origin:], count, datatype.Commit()], writable=True).unpack(packed)
    expected[indices] = memory[indices]
    np.testing.assert_array_equal(target, expected)


def test_buffer_specifications_select_the_expected_elements():
    grid = np.arange(12.0).reshape(3, 4)
    column = MPI.DOUBLE.Create_vector(3, 1, 4).Commit()
    absolute = MPI.DOUBLE.Create_hindexed([2], [MPI.Get_address(grid[1])]).Commit()
    for spec, expected in [
        (grid.T, range(12)),  # memory order
        ([grid, 3], range(3)),
        ([grid, 3, "d"], range(3)),
        ((grid, (2, 5), MPI.DOUBLE), [5, 6]),
        ([grid, None, 10, MPI.DOUBLE], [10, 11]),
        ([grid[0, 2:], 1, column], [2, 6, 10]),  # a buffer is a pointer into its base
        ([MPI.BOTTOM, 1, absolute], [4, 5]),
        ([np.array([-1], "i2"), MPI.BYTE], [255, 255]),
        (array.array("h", [7, 8]), [7, 8]),
        (np.array(2.5), [2.5]),
        ([None, MPI.INT], []),
    ]:
        assert parse_buffer(spec, writable=False).pack().tolist() == list(expected), spec
        if (fast := get_array(spec)) is not None and fast.flags.c_contiguous:
            assert fast.ravel().tolist() == list(expected), spec
    vector = parse_vector([grid, ([1, 2], [8, 0]), MPI.DOUBLE], True, 2)
    assert [block.pack().tolist() for block in vector.split()] == [[8], [0, 1]]


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ([np.zeros(4), 5], ValueError, "the buffer has 32 bytes"),
        ([np.zeros(4), 2, MPI.DOUBLE.Create_vector(2, 1, 2).Commit()], ValueError, "0 to 48"),
        ([np.zeros(4), MPI.DOUBLE.Create_contiguous(2)], MPI.Exception, "not committed"),
        (np.zeros((4, 4))[:, 0], BufferError, "not contiguous"),
        (b"constant", BufferError, "not writable"),
        (np.zeros(2, ">i4"), BufferError, "byte order"),
        (np.zeros(2, object), BufferError, "Python objects"),
        (np.zeros(2, "i,d"), KeyError, "cannot map"),
        ([np.zeros(3, "B"), MPI.SHORT], ValueError, "cannot infer count"),
    ],
)
def test_invalid_receive_buffer_raises(spec, error, message):
    with pytest.raises(error, match=message):
        parse_buffer(spec, writable=True)


def test_short_message_keeps_the_remaining_items():
    memory = np.full(6, -1.0)
    items = parse_buffer([memory, 1, MPI.DOUBLE.Create_vector(3, 1, 2).Commit()], writable=True)
    items.unpack(np.array([1.0, 2.0, 3.0]), 16)
    assert memory.tolist() == [1, -1, 2, -1, -1, -1]


def test_external32_is_big_endian_with_standard_sizes():
    for values, datatype, expected in [
        (np.array([1, -2], "l"), MPI.LONG, "00000001fffffffe"),
        (np.array([1.5]), MPI.DOUBLE, "3ff8000000000000"),
        (np.array([-1.5], np.longdouble), MPI.LONG_DOUBLE, "bfff8" + "0" * 27),
    ]:
        packed = bytearray(datatype.Pack_external_size("external32", len(values)))
        assert datatype.Pack_external("external32", values, packed, 0) == len(packed)
        assert packed.hex() == expected
        datatype.Unpack_external("external32", packed, 0, restored := np.zeros_like(values))
        np.testing.assert_array_equal(restored, values)


def test_dtlib_round_trip_keeps_fields_and_offsets():
    for align in (False, True):
        dtype = np.dtype([("f0", "i1"), ("f1", "f8", (2, 3)), ("f2", "i2,c8")], align=align)
        datatype = dtlib.from_numpy_dtype(dtype)
        assert (datatype.size, datatype.extent) == (59, dtype.itemsize)
        assert dtlib.to_numpy_dtype(datatype) == dtype


def test_constants_keep_their_identity_when_copied():
    constants = [
        MPI.INT,
        MPI.COMM_WORLD,
        MPI.COMM_NULL,
        MPI.IN_PLACE,
        MPI.GROUP_EMPTY,
        MPI.INFO_ENV,
    ]
    for copies in (copy.deepcopy(constants), pickle.loads(pickle.dumps(constants))):
        assert list(map(id, copies)) == list(map(id, constants))


@pytest.mark.pes(2)
def test_strided_messages_take_the_fast_path():
    comm, peer = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank
    sources = np.arange(2 * 60.0).reshape(2, 3, 4, 5)
    source, selection = sources[comm.rank], np.s_[1:, 1:3, 2:]
    block = MPI.DOUBLE.Create_subarray((3, 4, 5), (2, 2, 3), (1, 1, 2)).Commit()
    comm.Sendrecv([source, block], peer, 0, np.empty(12), peer)  # fills the caches

    def exchange_and_free(sent, received):
        received[-1] = received[-1].Dup()
        requests = [comm.Irecv(received, peer), comm.Isend(sent, peer)]
        received.pop().Free()
        MPI.Request.Waitall(requests)

    hit_count = process.message_hits
    for count in (12, 7, 0):  # 7 ends within a row
        for exchange in (exchange_and_free, lambda x, y: comm.Sendrecv(x, peer, 0, y, peer)):
            target, expected = np.full((2, 3, 4, 5), -1.0)
            sent = [source, 1, block] if count == 12 else source.ravel()[:count]
            exchange(sent, [target, 1, block])
            values = sources[peer][selection if count == 12 else ...].ravel()[:count]
            expected[selection].flat[:count] = values
            np.testing.assert_array_equal(target, expected)
    assert process.message_hits - hit_count == 9

    with pytest.raises(MPI.Exception, match="TRUNCATE"):
        comm.Sendrecv(source, peer, 0, [target, 1, block], peer)
    assert (target == -1).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("is_cma_denied", [False, True])
def test_long_strided_messages_are_correct_when_fragments_split_runs(is_cma_denied):
    comm, peer = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank
    process.is_cma_denied = is_cma_denied
    sources = np.random.default_rng(0).integers(1, 100, (2, 90, 70, 40), "uint8")
    for width in (1, 4, 16, 32, 37):
        selection = np.s_[1:, 3:, 2 : 2 + width]
        sizes, source = (89, 67, width), sources[comm.rank]
        block = MPI.BYTE.Create_subarray(source.shape, sizes, (1, 3, 2)).Commit()
        expected, packed = np.zeros_like(source), source[selection].copy()
        expected[selection] = sources[peer][selection]
        for sent in ([source, 1, block], [packed, MPI.BYTE]) * 2:
            targets = np.zeros((2, *source.shape), "uint8")
            comm.Sendrecv(sent, peer, 0, [targets[0], 1, block], peer)
            for sender in range(2):
                if comm.rank == sender:
                    comm.Send(sent, peer)
                else:
                    comm.Recv([targets[1], 1, block], peer)
            assert (targets == expected).all()
        in_place = source.copy()
        comm.Sendrecv([in_place, 1, block], peer, 0, [in_place, 1, block], peer)
        assert (in_place[selection] == expected[selection]).all()
        block.Free()


@pytest.mark.pes(1)
@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(draw_datatype(), st.integers(1, 3))
def test_messages_and_collectives_follow_the_type_map(drawn, count):
    comm, datatype = MPI.COMM_WORLD, drawn[0].Commit()
    offsets = np.add.outer(np.arange(count) * datatype.extent, np.array(drawn[1], int)).ravel()
    origin = -offsets.min(initial=0)
    memory = np.random.default_rng(0).integers(1, 256, origin + offsets.max(initial=0) + 1, "u1")
    expected = np.zeros_like(memory)
    expected[origin + offsets] = packed = memory[origin + offsets]
    for copy_items in [comm.Alltoall, lambda sent, target: comm.Sendrecv(sent, 0, 0, target)] * 2:
        received, target = np.zeros_like(packed), np.zeros_like(memory)
        copy_items([memory[origin:], count, datatype], [received, MPI.BYTE])
        copy_items([packed, MPI.BYTE], [target[origin:], count, datatype])
        assert received.tobytes() == packed.tobytes() and target.tobytes() == expected.tobytes()


@pytest.mark.pes(2)
@pytest.mark.parametrize(("run_count", "count"), [(3, 20_000), (900, 30), (30_000, 1)])
def test_long_irregular_messages_take_the_fast_path_when_fragments_split_runs(run_count, count):
    comm, peer, rng = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank, np.random.default_rng(0)
    starts = rng.permutation(run_count) * 8
    lengths = rng.integers(1, 4, run_count)
    datatype = MPI.BYTE.Create_indexed(lengths, starts).Create_resized(0, 8 * run_count).Commit()
    columns = np.concatenate(list(map(np.arange, starts, starts + lengths, strict=True)))
    sources = rng.integers(1, 256, (2, count, 8 * run_count), "uint8")
    source, packed = sources[comm.rank], sources[comm.rank][:, columns].copy()
    expected = np.zeros_like(source)
    expected[:, columns] = sources[peer][:, columns]
    for index, sent in enumerate(([source, datatype], [packed, MPI.BYTE]) * 2):
        target, hits = np.zeros_like(source), process.message_hits
        comm.Sendrecv(sent, peer, 0, [target, datatype], peer)
        assert (target == expected).all() and (index < 2 or process.message_hits == hits + 1)


@pytest.mark.pes(2)
def test_collective_with_a_recreated_datatype_and_numpy_root_takes_the_fast_path():
    comm, hit_counts = MPI.COMM_WORLD, []
    for stride in (2, 3, 2, 3):
        datatype, hits = MPI.INT.Create_vector(3, 1, stride).Commit(), process.mpi_collective_hits
        values = np.arange(7, dtype="i") * comm.rank
        comm.Bcast([values, 1, datatype], np.int32(1))
        hit_counts.append(process.mpi_collective_hits - hits)
        expected = [index * (comm.rank or index in (stride, 2 * stride)) for index in range(7)]
        assert values.tolist() == expected
        datatype.Free()
        with pytest.raises(MPI.Exception, match="freed"):
            comm.Bcast([values, 1, datatype], np.int32(1))
    assert hit_counts == [0, 0, 1, 1]
    for base, expected in ((MPI.INT, 2), (MPI.FLOAT, 2.0)):  # of equal layouts
        source, target = np.ones((2, 2), base.typechar)
        pair = base.Create_contiguous(2).Commit()
        comm.Allreduce([source, pair], [target, pair])
        assert target.tolist() == [expected] * 2


@pytest.mark.pes(2)
def test_sendrecv_into_strided_items_of_its_source_sends_original_data():
    comm, count = MPI.COMM_WORLD, 200_000
    peer, vector = 1 - comm.rank, MPI.DOUBLE.Create_vector(count, 1, 2).Commit()
    for _ in range(3):
        data = np.arange(2.0 * count) + comm.rank * 1e7
        comm.Sendrecv(data[:count], peer, 0, [data, 1, vector], peer)
        assert (data[::2] == np.arange(count) + peer * 1e7).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("export", [np.asarray, memoryview])
@pytest.mark.parametrize("stride", [1, 2])
def test_free_of_source_waits_for_isend(export, stride):
    comm, count = MPI.COMM_WORLD, 100_000
    vector = MPI.DOUBLE.Create_vector(count, 1, 2).Commit()
    for _ in range(2):  # the second call takes the fast path
        source = shmem.ones(2 * count)
        if comm.rank == 0:
            spec = [export(source), MPI.DOUBLE] if stride == 1 else [export(source), 1, vector]
            request = comm.Isend(spec, 1)
            shmem.free(source)
            source[:] = 0  # as the release of its pages would
            request.Wait()
        else:
            target = np.zeros(2 * count // stride)
            receiver = threading.Timer(0.05, comm.Recv, (target, 0))
            receiver.start()
            shmem.free(source)
            receiver.join()
            assert target.all()


@pytest.mark.pes(1)
@pytest.mark.parametrize("is_absolute", [False, True])
def test_repeated_collective_from_a_pointer_into_the_first_target_reads_that_array(is_absolute):
    first, second = np.full(4, 5.0), np.full(4, 9.0)
    pointer, origin = (MPI.BOTTOM, MPI.Get_address(first)) if is_absolute else (first[:0], 0)
    sent = [pointer, [1], [0], [MPI.DOUBLE.Create_hindexed([1], [origin + 24]).Commit()]]
    for target in (first, second):
        target[0] = 0
        MPI.COMM_WORLD.Alltoallw(sent, [target, [1], [0], [MPI.DOUBLE]])
        assert target[0] == 5


def test_freed_datatype_keeps_no_state_alive():
    datatype = MPI.DOUBLE.Create_indexed_block(1, range(12_345)).Commit()
    state = weakref.ref(datatype._state)
    datatype.Free()
    assert state() is None
