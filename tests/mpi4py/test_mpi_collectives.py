"""mpi4py's collectives on buffers and objects, and its operators. NumPy is the oracle."""

import array
import functools
import itertools
import pickle
import time

import numpy as np
import pytest
from collective_cases import get_tuning, make_values

import shmem
from shmem import MPI, dispatch
from shmem.abi.state import process

pytestmark = pytest.mark.multi_host(3)
WORLD = MPI.COMM_WORLD
POISON = -77


def run_blocking(comm, name, *arguments):
    getattr(comm, name)(*arguments)


def run_nonblocking(comm, name, *arguments):
    getattr(comm, f"I{name.lower()}")(*arguments).Wait()


def run_persistent(comm, name, *arguments):
    request = getattr(comm, f"{name}_init")(*arguments)
    request.Start()
    request.Wait()
    request.Free()


# The second call of a form takes the fast path.
FORMS = [run_blocking, run_blocking, run_nonblocking, run_nonblocking, run_persistent]


def make_sources(count):
    return [make_values("int32", count, rank).copy() for rank in range(WORLD.size)]


def list_fixed_count_cases(count, root):
    """Yield a name, the last arguments, every rank's source and the expected target."""
    rank, size = WORLD.rank, WORLD.size
    blocks, rows = make_sources(count), make_sources(count * size)
    own = slice(rank * count, (rank + 1) * count)
    yield "Allgather", (), blocks, np.concatenate(blocks)
    yield "Gather", (root,), blocks, np.concatenate(blocks) if rank == root else None
    yield "Scatter", (root,), rows, rows[root][own]
    yield "Alltoall", (), rows, np.concatenate([row[own] for row in rows])
    yield "Allreduce", (MPI.SUM,), blocks, sum(blocks)
    yield "Reduce", (MPI.SUM, root), blocks, sum(blocks) if rank == root else None
    yield "Reduce_scatter_block", (MPI.SUM,), rows, sum(rows)[own]
    yield "Scan", (MPI.SUM,), blocks, sum(blocks[: rank + 1])
    yield "Exscan", (MPI.SUM,), blocks, sum(blocks[:rank]) if rank else np.full(count, POISON)


@pytest.mark.pes(1, 3)
def test_fixed_count_calls_in_every_form_are_correct():
    rank, root = WORLD.rank, WORLD.size - 1
    for count, forms in [(3, FORMS), (0, FORMS[::2]), (get_tuning().tile // 4 + 5, FORMS[1:3])]:
        for run in forms:
            for name, arguments, sources, expected in list_fixed_count_cases(count, root):
                target = None if expected is None else np.full(len(expected), POISON, "int32")
                source = None if name == "Scatter" and rank != root else sources[rank]
                run(WORLD, name, source, target, *arguments)
                assert np.array_equal(target, expected), name
            data = make_sources(count)[rank]
            data.flags.writeable = rank != root
            run(WORLD, "Bcast", data, root)
            assert np.array_equal(data, make_sources(count)[root])
            run(WORLD, "Barrier")


@pytest.mark.pes(3)
def test_fixed_count_calls_in_place_are_correct():
    rank, root, count = WORLD.rank, 1, 5
    spellings = [MPI.IN_PLACE, MPI.IN_PLACE, None, [MPI.IN_PLACE, 0, MPI.INT]]
    for run, source in zip(FORMS[:4], spellings, strict=True):
        for name, arguments, sources, expected in list_fixed_count_cases(count, root):
            data = sources[rank].copy()
            if name == "Scatter":
                run(
                    WORLD,
                    name,
                    *((data, MPI.IN_PLACE) if rank == root else (None, data[:count])),
                    root,
                )
                expected = sources[rank] if rank == root else expected
            elif expected is None:
                run(WORLD, name, data, None, *arguments)
                continue
            else:
                if name in ("Allgather", "Gather"):
                    data = np.full(len(expected), POISON, "int32")
                    data[rank * count :][:count] = sources[rank]
                elif name == "Exscan" and rank == 0:
                    expected = sources[0]
                run(WORLD, name, source, data, *arguments)
            assert np.array_equal(data[: len(expected)], expected), name


@pytest.mark.pes(3)
def test_common_buffer_specifications_take_the_fast_path():
    rank, row = WORLD.rank, MPI.INT.Create_contiguous(2).Commit()
    padded = np.array([9, rank, 10 + rank, 9], "int32")
    source = padded[1:3]
    for spec in (
        source,
        [source, MPI.INT],
        (source, "i"),
        [source, MPI.BYTE],
        [source, 1, row],
        [padded, (2, 1), MPI.INT],
        [padded, np.int64(2), 1, MPI.INT],
        [padded[1:], 2],
        array.array("i", source),
        [source.tobytes(), MPI.INT],
    ):
        for _ in range(2):
            hits, target = process.mpi_collective_hits, np.zeros((2, 3), "int32", order="F")
            WORLD.Allgather(spec, target)
            assert target.tolist() == [[0, 1, 2], [10, 11, 12]]
        assert process.mpi_collective_hits == hits + 1, spec


@pytest.mark.pes(1, 3)
def test_variable_count_calls_in_every_form_are_correct():
    rank, size, root = WORLD.rank, WORLD.size, WORLD.size // 2
    for scale, forms in [(2, FORMS), (get_tuning().tile // 4, FORMS[1:3])]:
        counts = [0 if each == 2 else scale + each for each in range(size)]
        blocks = [make_values("int32", count, each).copy() for each, count in enumerate(counts)]
        displs = np.arange(size, dtype="int32")[::-1] * (scale + 3)
        whole = np.full(size * (scale + 3), POISON, "int32")
        for block, start in zip(blocks, displs, strict=True):
            whole[start : start + len(block)] = block
        for run in forms:
            for name, arguments in [("Gatherv", (root,)), ("Allgatherv", ())]:
                for is_in_place in (False, rank == root or name == "Allgatherv"):
                    target = np.full_like(whole, POISON)
                    if is_in_place:
                        target[displs[rank] :][: counts[rank]] = blocks[rank]
                    source = MPI.IN_PLACE if is_in_place else blocks[rank]
                    run(WORLD, name, source, [target, counts, displs, MPI.INT], *arguments)
                    assert np.array_equal(target, whole) or (name == "Gatherv" and rank != root)
            target = np.full(counts[rank], POISON, "int32")
            run(
                WORLD,
                "Scatterv",
                [whole, (counts, displs.tolist())] if rank == root else None,
                target,
                root,
            )
            assert np.array_equal(target, blocks[rank])

            pair_counts = [scale * ((rank + each) % 3) for each in range(size)]
            expected = np.repeat(10 * np.arange(size) + rank, pair_counts)
            source = np.repeat(10 * rank + np.arange(size), pair_counts)
            target = np.full_like(source, POISON)
            run(WORLD, "Alltoallv", [source, pair_counts], [target, pair_counts, MPI.INT64_T])
            run(WORLD, "Alltoallv", MPI.IN_PLACE, [source, pair_counts])
            assert np.array_equal(target, expected) and np.array_equal(source, expected)

            for each_counts in (counts, [scale] * size):
                sources, start = make_sources(sum(each_counts)), sum(each_counts[:rank])
                target = np.full(each_counts[rank], POISON, "int32")
                run(
                    WORLD,
                    "Reduce_scatter",
                    sources[rank],
                    target,
                    each_counts if scale > 2 else None,
                )
                assert np.array_equal(target, sum(sources)[start:][: len(target)])


@pytest.mark.pes(3)
def test_derived_datatypes_match_other_types_of_equal_bytes():
    rank = WORLD.rank
    columns = [
        MPI.DOUBLE.Create_subarray([3, 6], [3, 2], [0, 2 * each]).Commit() for each in range(3)
    ]
    column = MPI.DOUBLE.Create_vector(3, 1, 6).Create_resized(0, 8).Commit()
    for step, run in enumerate(FORMS):
        matrices = [np.arange(18.0).reshape(3, 6) + 100 * each + step for each in range(3)]
        stacked = np.zeros((9, 2))
        rows = [stacked, [48] * 3, [0, 48, 96], [MPI.BYTE] * 3]
        hits = process.mpi_collective_hits
        run(WORLD, "Alltoallw", [matrices[rank], columns], rows)
        assert process.mpi_collective_hits == hits + step % 2
        assert np.array_equal(stacked, np.vstack([each[:, 2 * rank :][:, :2] for each in matrices]))
        restored = np.zeros((3, 6))
        time.sleep(0.002 * rank)  # so that a non-blocking call unpacks in its Wait
        run(WORLD, "Alltoallw", rows, [restored, columns])
        assert np.array_equal(restored, matrices[rank])
        restored[:] = POISON
        run(WORLD, "Allgather", matrices[rank][0, :3], [restored, 1, column])
        assert np.array_equal(restored[:, :3].T, [each[0, :3] for each in matrices])
        assert (restored[:, 3:] == POISON).all()


@pytest.mark.pes(3)
def test_logical_location_and_user_operators_are_correct():
    rank = WORLD.rank
    values = np.array([[0, 5, 2, 0], [0, 0, 4, 8], [0, 0, 1, 3]], "int32")
    for op, ufunc in [
        (MPI.LAND, np.logical_and),
        (MPI.LOR, np.logical_or),
        (MPI.LXOR, np.logical_xor),
    ]:
        target = np.full(4, POISON, "int32")
        WORLD.Allreduce(values[rank], target, op)
        assert np.array_equal(target, ufunc.reduce(values))
    for datatype, code in [(MPI.DOUBLE_INT, "d"), (MPI.LONG_DOUBLE_INT, "g")]:
        pairs = np.zeros(4, np.dtype([("v", code), ("i", "i4")], align=True))
        for op, select in [(MPI.MAXLOC, np.argmax), (MPI.MINLOC, np.argmin)] * 2:
            pairs["v"], pairs["i"] = values[2 - rank], 2 - rank
            WORLD.Allreduce(MPI.IN_PLACE, [pairs, datatype], op)
            assert np.array_equal(pairs["i"], select(values, 0))
            assert np.array_equal(pairs["v"], values[pairs["i"], range(4)])

    def multiply(inbuf, inoutbuf, datatype):
        assert datatype == matrix_type
        left, right = (np.frombuffer(each, "int64").reshape(-1, 3, 3) for each in (inbuf, inoutbuf))
        right[:] = left @ right

    op, matrix_type = MPI.Op.Create(multiply), MPI.INT64_T.Create_contiguous(9).Commit()
    factors = [np.random.default_rng(each).integers(9, size=(3, 3, 3)) for each in range(3)]
    for run in FORMS[::2]:
        for name, last in [("Allreduce", 3), ("Scan", rank + 1), ("Reduce_scatter_block", 3)]:
            expected = functools.reduce(np.matmul, factors[:last])
            expected = expected[rank] if name == "Reduce_scatter_block" else expected
            target = np.zeros_like(expected)
            run(WORLD, name, [factors[rank], matrix_type], [target, matrix_type], op)
            assert np.array_equal(target, expected), name
    target = values[1].copy()
    MPI.SUM.Reduce_local(values[0], target)
    assert np.array_equal(target, values[0] + values[1])


@pytest.mark.pes(1, 5)
def test_object_calls_return_copies_and_reduce_in_mpi4py_order():
    rank, size, root = WORLD.rank, WORLD.size, WORLD.size - 1
    own = [rank]
    copy = WORLD.bcast(own, root)
    assert copy == [root] and copy is not own
    assert WORLD.gather(own, root) == ([[each] for each in range(size)] if rank == root else None)
    assert WORLD.scatter(iter(range(size)) if rank == root else None, root) == rank
    assert WORLD.allgather(str(rank)) == list("01234"[:size])
    assert WORLD.alltoall([(rank, each) for each in range(size)]) == [
        (each, rank) for each in range(size)
    ]
    assert WORLD.allreduce((-(rank % 2), rank), MPI.MINLOC) == ((-1, 1) if size > 1 else (0, 0))
    assert WORLD.scan(own) == list(range(rank + 1))
    assert WORLD.exscan(own) == (list(range(rank)) or None)
    for padding in ("", " " * get_tuning().tile):

        def combine(left, right, padding=padding):
            return f"({left.strip()}{right.strip()}){padding}"

        expected = "(((01)(23))4)" if size > 1 else "0"
        assert WORLD.allreduce(f"{rank}{padding}", combine).strip() == expected
        for each_root in {0, root}:
            result = WORLD.reduce(f"{rank}{padding}", combine, each_root)
            assert (result and result.strip()) == (expected if rank == each_root else None)
    try:
        MPI.pickle.__init__(lambda value: pickle.dumps(-value), pickle.loads)
        assert WORLD.allgather(rank) == [-each for each in range(size)]
    finally:
        MPI.pickle.__init__()


@pytest.mark.pes(2, 3)
def test_neighbor_calls_pair_opposite_directions():
    rank, size = WORLD.rank, WORLD.size
    for is_periodic in (True, False):
        cart = WORLD.Create_cart([size, 1], [is_periodic, True])
        senders = [*cart.Shift(0, 1), rank, rank]
        expected = [POISON if each < 0 else 10 * each + (k ^ 1) for k, each in enumerate(senders)]
        source = 10 * rank + np.arange(4)
        for run in FORMS:
            target = np.full(4, POISON)
            run(cart, "Neighbor_alltoall", source, target)
            assert target.tolist() == expected
            run(cart, "Neighbor_allgatherv", np.array([rank]), [target, [1] * 4])
            assert target.tolist() == [POISON if each < 0 else each for each in senders]
        assert cart.neighbor_alltoall(source.tolist()) == [
            None if each == POISON else each for each in expected
        ]
        cart.Free()


class DlpackExporter:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


@pytest.mark.pes(2)
def test_neighbor_call_on_dlpack_objects_after_empty_call_moves_data():
    cart = WORLD.Create_cart([2])
    for count in (0, 2):
        source, target = np.full(count, 1 + WORLD.rank), np.zeros((2, count), int)
        cart.Neighbor_allgather(DlpackExporter(source), DlpackExporter(target))
    assert target.tolist() == [[[0, 0], [2, 2]], [[1, 1], [0, 0]]][WORLD.rank]


@pytest.mark.pes(3)
def test_pending_calls_complete_in_any_order_and_beside_messages():
    rank, other = WORLD.rank, WORLD.Dup()
    order = 1 if rank else -1
    totals = np.array([[rank], [10 * rank]])
    for comm, total in [(WORLD, totals[0]), (other, totals[1])][::order]:
        request = comm.Iallreduce(MPI.IN_PLACE, total)
        if rank:
            request.Wait()
    other.Barrier()
    WORLD.Barrier()
    assert totals.tolist() == [[3], [30]]

    requests = [WORLD.Allreduce_init(MPI.IN_PLACE, total) for total in totals]
    for _ in range(2):
        MPI.Prequest.Startall(requests[::order])
        MPI.Request.Waitall(requests)
    assert totals.tolist() == [[27], [270]]

    message = np.full(100_000, rank)
    receive = WORLD.Irecv(message, 1) if rank == 0 else MPI.Request()
    if rank == 1:
        time.sleep(0.01)
        WORLD.Ssend(message, 0)
    WORLD.Barrier()
    barrier = other.Ibarrier()
    while not barrier.Test():
        pass
    receive.Wait()
    assert message[-1] == max(rank, 1)

    spec = [np.full(100_000, rank), MPI.INT64_T]
    large, request = spec[0], other.Ibcast(spec, 2)
    spec.clear()
    other.Free()
    request.Wait()
    assert (large == 2).all()


@pytest.mark.pes(2)
def test_invalid_arguments_raise_as_in_mpi4py_and_write_nothing():
    source, target = np.ones(4), np.zeros(4)
    WORLD.Allreduce(source, source.copy())
    for error, call in [
        (TypeError, lambda: WORLD.Allreduce(1.0, target)),
        (TypeError, lambda: WORLD.Allreduce(source, target, "sum")),
        (BufferError, lambda: WORLD.Allreduce(source, [bytes(32), MPI.DOUBLE])),
        (ValueError, lambda: WORLD.Allreduce(source[:3], target)),
        (ValueError, lambda: WORLD.Allreduce(source.astype("int64"), target)),
        (ValueError, lambda: WORLD.Allreduce([source, 5], [target, 5])),
        (ValueError, lambda: WORLD.Allgatherv(source[:2], [target, [2, 2, 0]])),
        (ValueError, lambda: WORLD.Allgatherv(source[:2], [target, ([2, 2], [0, 3])])),
        (ValueError, lambda: WORLD.alltoall([1])),
    ]:
        with pytest.raises(error):
            call()
    for error_class, call in [
        (MPI.ERR_ROOT, lambda: WORLD.Bcast(target, 2)),
        (MPI.ERR_ROOT, lambda: WORLD.bcast(1, -1)),
        (MPI.ERR_OP, lambda: WORLD.Allreduce(source, target, MPI.BXOR)),
        (MPI.ERR_OP, lambda: WORLD.Iallreduce(source, target, MPI.REPLACE)),
        (MPI.ERR_TRUNCATE, lambda: WORLD.Allgather(source, target)),
        (MPI.ERR_COMM, lambda: MPI.COMM_NULL.Barrier()),
    ]:
        with pytest.raises(MPI.Exception) as caught:
            call()
        assert caught.value.Get_error_class() == error_class
    if WORLD.rank == 0:  # a call that one rank retries is valid
        with pytest.raises(TypeError):
            WORLD.Allreduce(1.0, target)
    WORLD.Barrier()
    with pytest.raises(shmem.MismatchError, match=r"Comm.Allreduce\(count=4.* but .*Comm.Iscan"):
        WORLD.Iscan(source, target).Wait() if WORLD.rank else WORLD.Allreduce(source, target)
    assert not target.any()


@pytest.mark.pes(2, 3)
@pytest.mark.parametrize("width", [2, 40, 700])
def test_repeated_alltoallw_is_correct_for_each_mix_of_layouts_and_memory(width):
    comm = MPI.COMM_WORLD
    rank, size = comm.rank, comm.size
    shape = size * width // 2, size * width
    sources = np.random.default_rng(0).integers(1, 1 << 30, (size, *shape), "i")

    def split(matrix, is_strided):
        return np.split(matrix, size, axis=1 if is_strided else 0)

    def make_types(is_strided):
        block = split(sources[0], is_strided)[0].shape
        starts = [(0, k * block[1]) if is_strided else (k * block[0], 0) for k in range(size)]
        return [MPI.INT.Create_subarray(shape, block, start).Commit() for start in starts]

    heap_arrays = shmem.zeros((2, *shape), "i")
    # For each rank, bits for a strided source, a strided target and arrays in the heap.
    for modes in [(mode,) * 3 for mode in range(8)] + [(1, 2, 7), (6, 5, 3), (4, 3, 0)]:
        source, target = heap_arrays if modes[rank] & 4 else np.zeros((2, *shape), "i")
        expected, types = np.zeros_like(target), [make_types(modes[rank] & bit) for bit in (1, 2)]
        for sender, block in enumerate(split(expected, modes[rank] & 2)):
            block.flat = split(sources[sender], modes[sender] & 1)[rank].flat
        for repeat in range(3):
            source[...], target[...] = sources[rank], -1
            if repeat == 2 and rank == 0:  # so that it alone does not use a recipe
                dispatch.clear_cache()
            hits = process.mpi_collective_hits
            comm.Alltoallw([source, types[0]], [target, types[1]])
            assert (target == expected).all(), (modes, repeat)
            assert repeat != 1 or process.mpi_collective_hits == hits + 1
    for _ in range(2):
        matrix, types = sources[rank].copy(), make_types(True)
        comm.Alltoallw(MPI.IN_PLACE, [matrix, types])
        assert (matrix == np.hstack([split(each, True)[rank] for each in sources])).all()


@pytest.mark.pes(2, 3)
@pytest.mark.parametrize("count", [1500, 300_000])
@pytest.mark.parametrize("name", ["Bcast", "Gather", "Scatter", "Allgather", "Alltoall"])
def test_repeated_collective_with_strided_items_on_some_ranks_is_correct(name, count):
    rank, size = WORLD.rank, WORLD.size
    is_root, data = rank == 1, np.random.default_rng(0).integers(1, 99, (size, size, count), "i")
    sent = data[rank] if name in ("Scatter", "Alltoall") else data[rank, :1]
    expected = {"Bcast": data[1, :1], "Scatter": data[1, [rank]], "Alltoall": data[:, rank]}
    expected = expected.get(name, data[:, 0])
    methods = [getattr(WORLD, each) for each in (name, f"{name}v") if hasattr(WORLD, each)]
    root = [1] * (name in ("Bcast", "Gather", "Scatter"))
    for stride in (2, 1 + is_root, 2 - is_root):
        datatype = MPI.INT.Create_resized(0, 4 * stride).Commit()
        for method, is_in_place in itertools.product(methods, (False, False, True, True)):
            source, target = (np.zeros((*each.shape, stride), "i") for each in (sent, expected))
            source[..., 0] = sent
            specs = [[source, datatype], [target, datatype]]
            if name == "Bcast":
                target[...], specs = source * is_root, specs[1:]
            elif is_in_place and name != "Scatter" and (is_root or not root):
                target[slice(None) if name == "Alltoall" else rank] = source
                specs[0] = MPI.IN_PLACE
            method(*specs, *root)
            if is_root or name != "Gather":
                assert (target[..., 0] == expected).all() and not target[..., 1:].any()
    assert WORLD.team._get_comms()[0].state.is_cma_denied <= any(
        WORLD.allgather(process.is_cma_denied)
    )


@pytest.mark.pes(2, 3)
@pytest.mark.parametrize("count", [40_002, 600_007])
def test_large_reduction_with_user_operator_keeps_rank_order(count):
    def combine(first, second, datatype):
        result = np.frombuffer(second, "l")
        result += 3 * np.frombuffer(first, "l")

    op, rank = MPI.Op.Create(combine), WORLD.rank
    sources = np.random.default_rng(0).integers(1000, size=(WORLD.size, count))
    expected = functools.reduce(lambda first, second: 3 * first + second, sources)
    target, in_place = np.full(count, POISON), sources[rank].copy()
    WORLD.Allreduce(MPI.IN_PLACE, in_place, op)
    WORLD.Reduce(sources[rank], target if rank == 1 else None, op, 1)
    assert (in_place == expected).all() and (target == (expected if rank == 1 else POISON)).all()
    WORLD.Scan(sources[rank], target, op)
    assert (target == sum(3 ** (rank - each) * sources[each] for each in range(rank + 1))).all()
    request = WORLD.Allreduce_init(sources[rank], target, op)
    request.Start()
    request.Wait()
    request.Free()
    assert (target == expected).all()


@pytest.mark.pes(3)
def test_repeated_call_applies_its_own_user_operator_and_datatype():
    rank, datatypes = WORLD.rank, []

    def create_operator(base):
        def append_digit(inbuf, inoutbuf, datatype):
            datatypes.append(datatype == items)
            if step == 1:
                datatype.free()
            np.frombuffer(inoutbuf, "int64")[::step] += base * np.frombuffer(inbuf, "int64")[::step]

        return MPI.Op.Create(append_digit)

    for step, name in itertools.product([1, 2], ["Allreduce", "Reduce", "Scan", "Exscan"]):
        last = {"Allreduce": 3, "Reduce": 3 * (rank == 0), "Scan": rank + 1, "Exscan": rank}[name]
        for base in (10, 100):
            items = MPI.INT64_T.Create_vector(2, 1, 2).Commit() if step == 2 else MPI.INT64_T
            op, target, hits = (
                create_operator(base),
                np.full(3, POISON),
                process.mpi_collective_hits,
            )
            getattr(WORLD, name)([np.full(3, rank + 1), items], [target, items], op)
            expected = np.full(3, POISON)
            if last:
                expected[::step] = functools.reduce(lambda a, b: base * a + b, range(1, last + 1))
            assert np.array_equal(target, expected), (name, step, base)
            op.Free()
        assert process.mpi_collective_hits > hits or shmem.TEAM_SHARED.n_pes() < 3
        with pytest.raises(MPI.Exception, match="freed"):
            getattr(WORLD, name)([np.full(3, rank + 1), items], [target, items], op)
    assert datatypes and all(datatypes)
