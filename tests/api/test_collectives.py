"""Fixed-count collectives, compared with NumPy."""

import itertools
import random
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
from collective_cases import (
    COLLECTIVES,
    LARGE_JOB_TUNING,
    LAYOUTS,
    MODES,
    POISON,
    expected_target,
    fill_array,
    get_tuning,
    make_runners,
    make_values,
    make_view,
    override_tuning,
    reduce_in_order,
    use_small_tuning,
)

import shmem
from shmem.abi.state import process
from shmem.api import collectives
from shmem.job.lifecycle import get_current_job

pytestmark = pytest.mark.multi_host(2, 3, 5)

MOVED = ["uint8", "int16", "float64", "complex128", "S3", "U2", ">i4", "M8[s]", "u1,<i4"]
# With each operator's identity.
REDUCED = [
    ("float32", "sum", 0),
    ("float16", "sum", 0),
    ("complex128", "sum", 0),
    ("float64", "prod", 1),
    ("int8", "max", -128),
    (">u2", "and", 0xFFFF),
]


def call_collective(name, target, source, op, root, **options):
    collective = COLLECTIVES[name]
    options.update({"op": op} if collective.is_reduction else {})
    options.update({"root": root} if collective.is_rooted else {})
    if name == "exclusive scan":
        return shmem.scan(target, source, exclusive=True, **options)
    return getattr(shmem, name)(target, source, **options)


@dataclass
class Operands:
    """The layout and placement of one PE's arrays."""

    heap: tuple = (False, False)  # target, source
    layouts: tuple = ("contiguous", "contiguous")
    tail: int = 0
    alias: str | None = None
    offset: int = 0  # in bytes, so arrays may be misaligned

    @classmethod
    def draw(cls, rng, heap_share):
        def layout():
            return rng.choice(LAYOUTS) if rng.random() < 0.3 else "contiguous"

        return cls(
            (rng.random() < heap_share, rng.random() < heap_share),
            (layout(), layout()),
            rng.choice((0, 0, 6)),
            rng.choice((None, None, None, "in place", "in place", "partial")),
            rng.choice((0, 0, 64, 3)),
        )


class Checker:
    """Runs a call and compares all memory under its arrays, including gaps and tails."""

    def __init__(self, max_bytes):
        self._pools = np.empty((2, max_bytes), np.uint8), shmem.empty((2, max_bytes), np.uint8)
        self._salt = 0

    def check(self, name, count, dtype, mode, operands, op=None, identity=None, root=0):
        collective, my_pe, n = COLLECTIVES[name], shmem.my_pe(), shmem.n_pes()
        dtype = np.dtype(dtype)
        blocks = [collective.get_block_counts(n, pe == root) for pe in range(n)]
        sizes = [count * number for number in blocks[my_pe]]
        # A scatter's target sets the count on the PEs that have no source.
        sizes[0] += operands.tail * bool(blocks[my_pe][1])
        spread = 2 if "strided" in operands.layouts else 1
        nbytes = spread * (max(sizes) + operands.tail + 1) * dtype.itemsize
        memories = [
            self._pools[in_heap][role, operands.offset :][:nbytes]
            for role, in_heap in enumerate(operands.heap)
        ]
        starts, layouts = [0, 0], operands.layouts
        if operands.alias and all(blocks[my_pe]):
            distance = collective.get_in_place_offset(my_pe) * count + (operands.alias == "partial")
            memories = memories[:1]
            starts = [max(-distance, 0) * dtype.itemsize, max(distance, 0) * dtype.itemsize]
            layouts = layouts if distance in (0, 1) else ("contiguous", "contiguous")
            if layouts[1] == "strided" and distance:
                layouts = (layouts[0], "reversed")

        def view(memories, role):
            return make_view(memories[-role][starts[role] :], dtype, sizes[role], layouts[role])

        target, source = (view(memories, role) if blocks[my_pe][role] else None for role in (0, 1))
        for run in make_runners(
            mode,
            lambda **call_options: call_collective(name, target, source, op, root, **call_options),
        ):
            self._salt += 1
            sources = [make_values(dtype, count * blocks[pe][1], pe, self._salt) for pe in range(n)]
            for memory in memories:
                memory[:] = POISON
            if source is not None:
                fill_array(source, sources[my_pe])
            expected_memories = [memory.copy() for memory in memories]
            if target is not None:
                expected_values = expected_target(
                    name, sources, my_pe, root, lambda s: reduce_in_order(s, op), identity
                )
                fill_array(view(expected_memories, 0), expected_values)
            run()
            for memory, expected_memory in zip(memories, expected_memories, strict=True):
                assert np.array_equal(memory, expected_memory), (
                    name,
                    count,
                    dtype,
                    op,
                    root,
                    mode,
                    operands,
                )


def get_thresholds(name):
    """Return the block sizes in bytes at which the algorithm or the tile count changes."""
    limits, n = get_tuning(), shmem.n_pes()
    pieces = max(n - 1, 1) if name in ("alltoall", "scatter", "reduce_scatter") else 1
    crossover = limits.sliced if name in ("allreduce", "reduce_to") else limits.direct // pieces
    return crossover, limits.tile // pieces // 64 * 64


@pytest.mark.pes(1, 2, 3, 5, 8)
def test_collective_around_every_threshold_matches_numpy():
    pe, n = shmem.my_pe(), shmem.n_pes()
    checker = Checker(
        (n + 1) * max(get_tuning().tile, get_tuning().direct, get_tuning().sliced) + 4096
    )
    for index, name in enumerate(COLLECTIVES):
        crossover, tile = (nbytes // 4 for nbytes in get_thresholds(name))
        cases = [(count, True) for count in (0, 1, crossover, crossover + 1, tile + 1)]
        cases += [(count, False) for count in (crossover + 1, tile, tile + 1)]
        cases += [(crossover + 1, pe != index % n)]
        for count, heap in cases:
            operands = Operands((heap, heap), offset=64 * pe)
            checker.check(name, count, "float32", "first", operands, "sum", 0, index % n)


@pytest.mark.pes(1, 2, 3, 5, 8)
@pytest.mark.parametrize("mode", MODES)
def test_collective_random_operands_match_numpy(mode, monkeypatch):
    use_small_tuning(monkeypatch)
    pe, n = shmem.my_pe(), shmem.n_pes()
    shared, own = random.Random(f"{mode} {n}"), random.Random(f"{mode} {n} {pe}")
    checker = Checker(6 * n * get_tuning().tile)
    for name in list(COLLECTIVES) * max(24 // n, 3):
        moved = (shared.choice(MOVED), None, None)
        dtype, op, identity = shared.choice(REDUCED) if COLLECTIVES[name].is_reduction else moved
        crossover, tile = get_thresholds(name)
        nbytes = shared.choice((0, 40, crossover, 2 * crossover, 3 * crossover, tile, 2.3 * tile))
        count = max(int(nbytes) // np.dtype(dtype).itemsize + shared.choice((-1, 0, 1)), 0)
        operands = Operands.draw(own, heap_share=shared.choice((0, 0.7, 1, 1)))
        checker.check(name, count, dtype, mode, operands, op, identity, shared.randrange(n))


@pytest.mark.pes(2, 5)
@pytest.mark.single_host("selects protocols of one host")
def test_collective_with_tree_loops_pipeline_and_cma_matches_numpy(monkeypatch):
    override_tuning(monkeypatch, **LARGE_JOB_TUNING)
    checker, root = Checker(1 << 20), 0
    for name, count, heap in product(COLLECTIVES, (1, 300, 5001, 10_001), (False, True)):
        root = (root + 1) % shmem.n_pes()
        checker.check(name, count, "float32", "eager", Operands((heap, heap)), "sum", 0, root // 2)


@pytest.mark.pes(3)
def test_collective_repeated_with_new_size_or_address_takes_fast_path(monkeypatch):
    use_small_tuning(monkeypatch)
    checker = Checker(1 << 20)
    for name in COLLECTIVES:
        checker.check(name, 1, "float32", "cached", Operands(), "sum", 0, 1)
    shmem.barrier_all()
    monkeypatch.setattr(
        collectives, "issue_collective", lambda *call: pytest.fail(f"not cached: {call}")
    )
    shmem.barrier_all()
    for name, collective in COLLECTIVES.items():
        for count in (0, 5, 700, 10_001):
            for heap in (False, True, shmem.my_pe() == 2):
                for alias in (None, "in place")[: 1 + collective.allows_in_place]:
                    operands = Operands((heap, heap), tail=2, alias=alias)
                    checker.check(name, count, "float32", "cached", operands, "sum", 0, 1)
        for layouts in itertools.product(LAYOUTS, repeat=2):
            for alias in (None, "in place", "partial"):
                operands = Operands(layouts=layouts, alias=alias)
                checker.check(name, 30, "float32", "cached", operands, "sum", 0, 1)
    data = np.arange(7, dtype="float32") + 10 * shmem.my_pe()
    shmem.broadcast(data, None, 1, size=2)
    assert data[:3].tolist() == [10, 11, 2 + 10 * shmem.my_pe()]


@pytest.mark.pes(3)
def test_collective_accepts_size_scalars_subclasses_and_shapes():
    my_pe = shmem.my_pe()
    target, source = np.full(8, -1), np.arange(9) + 10 * my_pe
    shmem.alltoall(target, source, 2)
    assert target.tolist() == [10 * pe + 2 * my_pe + i for pe in range(3) for i in (0, 1)] + [
        -1,
        -1,
    ]
    shmem.broadcast(source, None, np.int64(2), 3)
    assert source.tolist() == [20, 21, 22, *range(10 * my_pe + 3, 10 * my_pe + 9)]
    for _ in range(2):
        scalar = np.array(my_pe + 1.0)
        shmem.allreduce(scalar, scalar, "PROD")
        assert scalar == 6
        grid = np.zeros((2, 3), np.int64, order="F").view(np.recarray)
        shmem.allgather(grid, np.array([[my_pe], [-my_pe]]))
        assert grid.tolist() == [[0, 0, 1], [-1, 2, -2]]


@pytest.mark.pes(1, 2, 3)
@pytest.mark.parametrize("difference", [None, "shape", "order", "target", "stream"])
def test_collective_large_fortran_arrays_pair_in_logical_order(difference):
    my_pe, n, stream = shmem.my_pe(), shmem.n_pes(), shmem.Stream()
    all_agree = difference is None and shmem.TEAM_SHARED.n_pes() == n
    difference = difference if my_pe == 1 else None
    shape, order = (
        (300, 150) if difference == "shape" else (150, 300),
        "C" if difference == "order" else "F",
    )
    sources = [make_values("float32", 45_000, pe) for pe in range(n)]
    shmem.allreduce(np.empty_like(sources[0]), sources[0], "sum")  # first cached for C order
    for memory in (np.empty((2, 45_000), "float32"), shmem.empty((2, 45_000), "float32")):
        source = memory[0].reshape(shape, order=order)
        apart = memory[1].reshape(shape, order="C" if difference == "target" else order)
        for name in ("allreduce", "broadcast", "reduce_to", "scan", "exclusive scan"):
            expected = expected_target(
                name, sources, my_pe, n - 1, lambda s: reduce_in_order(s, "sum"), 0
            )
            for target in (apart, apart, source):
                packed_hits, hits = process.packed_hits, process.collective_hits
                apart[:], source[:] = -1, sources[my_pe].reshape(shape)
                call_options = {"stream": stream} if difference == "stream" else {}
                call_collective(name, target, source, "sum", n - 1, **call_options)
                stream.synchronize()
                assert not expected.size or np.array_equal(target.ravel(), expected), name
            if all_agree and name == "allreduce":
                assert (process.packed_hits, process.collective_hits) == (packed_hits, hits + 1)


@pytest.mark.pes(3)
@pytest.mark.single_host("accesses a peer through shared memory")
def test_collective_with_view_of_peer_as_source_is_correct():
    count = get_tuning().direct
    own_source, target = shmem.full(count, shmem.my_pe(), "int32"), np.empty((3, count), "int32")
    shmem.barrier_all()
    shmem.allgather(target, shmem.ptr(own_source, (shmem.my_pe() + 1) % 3))
    assert (target == [[1], [2], [0]]).all()


@pytest.mark.pes(3)
def test_eager_calls_streams_and_replays_keep_issue_order():
    total, stream = np.array([shmem.my_pe() + 1]), shmem.Stream()
    with shmem.capture() as graph:
        shmem.allreduce(total, total)
    for _ in range(5):
        shmem.allreduce(total, total, stream=stream)
        shmem.allreduce(total, total)
        graph.replay(stream=stream)
        graph.replay()
    assert total == 6 * 3**19


@pytest.mark.pes(2)
@pytest.mark.single_host("too slow over TCP")
def test_broadcast_over_2_gib_is_correct():
    """Only PE 1's target commits pages: the root's zeros are never written."""
    count = (1 << 31) + 4099
    if shmem.allgather_object(get_current_job().segment.get_available_bytes())[0] < 2 * count:
        pytest.skip("needs 4 GiB of free memory")
    marks = [0, (1 << 31) - 1, 1 << 31, count - 1]
    data = np.zeros(count, np.uint8)
    if shmem.my_pe() == 0:
        data[marks] = 1, 2, 3, 4
    shmem.broadcast(data, data, 0)
    assert data[marks].tolist() == [1, 2, 3, 4]
    assert np.count_nonzero(data) == 4
