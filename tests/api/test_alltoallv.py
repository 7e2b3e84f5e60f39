"""alltoallv and collect against NumPy."""

import functools
import random

import numpy as np
import pytest
from collective_cases import (
    LARGE_JOB_TUNING,
    LAYOUTS,
    MODES,
    POISON,
    fill_array,
    get_tuning,
    make_runners,
    make_values,
    make_view,
    override_tuning,
    use_small_tuning,
)

import shmem
from shmem.collectives import variable_count

pytestmark = pytest.mark.multi_host(3)


def make_displacements(rng, counts, scattered):
    """Return displacements and the row count: packed in order, or shuffled with gaps."""
    order = rng.sample(range(len(counts)), len(counts)) if scattered else range(len(counts))
    starts, end = [0] * len(counts), 0
    for pe in order:
        starts[pe] = end + scattered * rng.randrange(3)
        end = starts[pe] + int(counts[pe])
    return starts, end + rng.randrange(2)


def check_alltoallv(rng, mode, pools, max_bytes, heap_share):
    """Check one call. All PEs draw all parameters, so each knows its peers' layouts."""
    my_pe, n = shmem.my_pe(), shmem.n_pes()
    dtype, row = np.dtype(rng.choice(("uint8", "int32", "S3"))), rng.choice(((), (), (3,), (2, 2)))
    width = int(np.prod(row))
    max_count = max(max_bytes // (width * dtype.itemsize), 1)
    choices = [0, max_count, max_count + 1, rng.randrange(max_count), rng.randrange(max_count)]
    counts = np.array(rng.choices(choices, k=n * n)).reshape(n, n)
    send_scattered = rng.choices((False, True), k=n)
    sent = [make_displacements(rng, counts[pe], send_scattered[pe]) for pe in range(n)]

    own_rng = random.Random(f"{rng.random()} {my_pe}")
    recv_scattered = own_rng.random() < 0.5
    recv_starts, target_rows = make_displacements(own_rng, counts[:, my_pe], recv_scattered)
    sequence_type = own_rng.choice(
        (np.ndarray.tolist, lambda c: tuple(c.tolist()), np.copy, np.int32, np.uint64)
    )
    arguments = [
        sequence_type(np.array(entries)) if is_given else None
        for entries, is_given in (
            (counts[my_pe], True),
            (counts[:, my_pe], own_rng.random() < 0.6),
            (sent[my_pe][0], send_scattered[my_pe]),
            (recv_starts, recv_scattered),
        )
    ]
    nbytes = 2 * max(target_rows, sent[my_pe][1]) * width * dtype.itemsize
    memories = [pools[own_rng.random() < heap_share][role, :nbytes] for role in (0, 1)]
    if own_rng.random() < 0.15:
        memories[1] = memories[0]
    layouts = [
        own_rng.choice(LAYOUTS) if own_rng.random() < 0.2 else "contiguous" for _ in range(2)
    ]
    target = make_view(memories[0], dtype, (target_rows, *row), layouts[0])
    source = make_view(memories[1], dtype, (sent[my_pe][1], *row), layouts[1])

    def issue_call(**options):
        return shmem.alltoallv(target, source, *arguments, **options)

    for salt, run in enumerate(make_runners(mode, issue_call)):
        sources = [make_values(dtype, sent[pe][1] * width, pe, salt) for pe in range(n)]
        memories[0][:] = POISON
        fill_array(source, sources[my_pe])
        expected_memory = memories[0].copy()
        expected = make_view(expected_memory, dtype, target.shape, layouts[0])
        for pe in range(n):
            block = sources[pe].reshape(-1, *row)[sent[pe][0][my_pe] :][: counts[pe, my_pe]]
            expected[recv_starts[pe] :][: len(block)] = block
        assert run().tolist() == counts[:, my_pe].tolist()
        assert np.array_equal(memories[0], expected_memory), (counts, arguments, layouts)


def make_pools(nbytes):
    return np.empty((2, nbytes), np.uint8), shmem.empty((2, nbytes), np.uint8)


@pytest.mark.pes(1, 2, 3, 5, 8)
def test_alltoallv_random_counts_and_layouts_match_numpy(monkeypatch):
    use_small_tuning(monkeypatch)
    n, limits = shmem.n_pes(), get_tuning()
    rng, pools = random.Random(n), make_pools(8 * n * limits.tile)
    block = limits.tile // max(n - 1, 1)
    for mode in MODES * max(16 // n, 3):
        max_bytes = rng.choice((8, limits.direct // n, limits.direct, block - 64, 3 * block))
        check_alltoallv(rng, mode, pools, max_bytes, rng.choice((0, 0.7, 1, 1)))


@pytest.mark.pes(5)
@pytest.mark.single_host("selects protocols of one host")
def test_alltoallv_with_loops_over_members_matches_numpy(monkeypatch):
    override_tuning(monkeypatch, **LARGE_JOB_TUNING)
    rng, pools = random.Random(5), make_pools(1 << 20)
    for max_bytes in (8, 512, 4000, 12_000, 25_000) * 3:
        check_alltoallv(rng, rng.choice(MODES), pools, max_bytes, rng.choice((0, 0, 1)))


@pytest.mark.pes(2, 3)
def test_alltoallv_around_default_thresholds_matches_numpy():
    n, limits = shmem.n_pes(), get_tuning()
    rng, pools = random.Random(0), make_pools(8 * n * max(limits.tile, limits.direct))
    for max_bytes in (limits.direct // n, limits.direct, limits.tile // (n - 1) - 64, limits.tile):
        for heap_share in (0, 1):
            check_alltoallv(rng, "cached", pools, max_bytes, heap_share)


@pytest.mark.pes(3)
def test_alltoallv_with_receive_counts_on_some_pes_succeeds():
    my_pe, target = shmem.my_pe(), np.zeros(3, int)
    for step in range(4):
        shmem.alltoallv(target, np.full(3, 10 * step + my_pe), [1] * 3, [1] * 3 if my_pe else None)
        assert target.tolist() == [10 * step + pe for pe in range(3)]
    shmem.barrier_all()


@pytest.mark.pes(2)
def test_alltoallv_on_fast_path_reads_new_counts_and_returns_new_array(monkeypatch):
    my_pe, target = shmem.my_pe(), np.zeros(20, int)
    source = np.arange(20) + 100 * my_pe
    first = shmem.alltoallv(target, source, [1, 1])
    monkeypatch.setattr(
        variable_count, "submit_operations", lambda *issue_call: pytest.fail("not cached")
    )
    for count, sequence_type in enumerate((list, tuple, np.array), 2):
        assert shmem.alltoallv(target, source, sequence_type([count, count])).tolist() == [
            count,
            count,
        ]
        blocks = [np.arange(count) + my_pe * count + 100 * pe for pe in (0, 1)]
        assert np.array_equal(target[: 2 * count], np.concatenate(blocks))
    assert first.tolist() == [1, 1]


@pytest.mark.pes(3)
def test_alltoallv_replay_rereads_counts_and_supports_round_trip():
    pe = shmem.my_pe()
    counts, source = np.zeros(3, np.int64), make_values("float32", 24, pe).reshape(12, 2)
    received_rows, returned_rows = np.zeros((12, 2), "float32"), np.zeros((12, 2), "float32")
    with shmem.capture() as graph:
        received = shmem.alltoallv(received_rows, source, counts)
        shmem.alltoallv(returned_rows, received_rows, received, counts)
    for matrix in np.random.default_rng(0).integers(0, 5, (6, 3, 3)):
        counts[:], returned_rows[:] = matrix[pe], 0
        graph.replay()
        assert np.array_equal(received, matrix[:, pe])
        assert np.array_equal(returned_rows[: counts.sum()], source[: counts.sum()])
        assert not returned_rows[counts.sum() :].any()


@pytest.mark.pes(1, 2, 5)
def test_collect_with_variable_counts_matches_numpy(monkeypatch):
    use_small_tuning(monkeypatch)
    my_pe, n = shmem.my_pe(), shmem.n_pes()
    rng, pools = random.Random(n), make_pools(1 << 20)
    for mode in MODES * 3:
        scale = rng.choice((1, 300, 3000))
        counts = [scale * rng.randrange(4) for _ in range(n)]
        extra, layouts = (
            rng.choice((0, 0, 4)),
            rng.choices(["contiguous"] * 5 + ["strided", "reversed"], k=2),
        )
        pool = pools[rng.randrange(2)]
        target = make_view(pool[0], "int32", sum(counts) + 6, layouts[0])
        source = make_view(pool[1], "int32", counts[my_pe] + extra, layouts[1])
        size = counts[my_pe] if extra else None
        issue_call = functools.partial(shmem.collect, target, source, size)
        for salt, run in enumerate(make_runners(mode, issue_call)):
            blocks = [make_values("int32", counts[pe], pe, salt) for pe in range(n)]
            target[...] = -1
            fill_array(source, blocks[my_pe])
            run()
            assert np.array_equal(target.reshape(-1), np.concatenate([*blocks, [-1] * 6]))


@pytest.mark.pes(2)
def test_collect_on_fast_path_pairs_with_slow_path(monkeypatch):
    pe, target = shmem.my_pe(), np.zeros(8, int)
    shmem.collect(target, np.zeros(1, int))
    with pytest.raises(ValueError, match="Fortran"):
        shmem.collect(target.reshape(2, 4).T, np.zeros(pe, int))
    if pe == 0:
        monkeypatch.setattr(
            variable_count, "submit_operations", lambda *issue_call: pytest.fail("not cached")
        )
    for count in (0, 3):
        shmem.collect(target, np.full((2, 2), 9) if pe else np.arange(count))
        assert target[: count + 4].tolist() == [*range(count), 9, 9, 9, 9]
