"""The graph passes: when each applies, when it must not, and what peers can observe."""

import os
import time

import numpy as np
import pytest

import shmem
from shmem import kernels
from shmem.kernels.demos.graph import record_steps

LARGE = 20_001  # int32 elements: several tiles, and not small at any PE count
DEMO = "synchronize tile synchronize deliver synchronize"


def make_ramp(pe, count, offset=0):
    return np.arange(count, dtype=np.int32) * 7 + 1000 * pe + offset


def make_all_ramps(count, offset=0):
    return np.array([make_ramp(pe, count, offset) for pe in range(shmem.n_pes())])


def make_own_ramp(count, offset=0, make=shmem.array):
    return make(make_ramp(shmem.my_pe(), count, offset))


def get_optimized_lines(graph):
    return [line[5:] for line in graph.explain().split("After the passes")[1].splitlines()[1:]]


def get_optimized_names(graph):
    """Return the first word of each optimized operation."""
    return " ".join(
        line.replace("(", " ").replace(",", " ").split()[0] for line in get_optimized_lines(graph)
    )


@pytest.mark.pes(1, 2, 3)
def test_optimizer_demo_graph_leaves_two_kernels_and_at_most_one_gather():
    a, b, result = (
        make_own_ramp(LARGE),
        make_own_ramp(LARGE, 5),
        np.zeros(LARGE * shmem.n_pes(), np.int32),
    )
    with shmem.capture() as graph:
        record_steps(graph, a, b, result)
    graph.replay(times=3)
    assert get_optimized_names(graph) == (
        DEMO if shmem.n_pes() > 1 else "add synchronize add synchronize"
    )
    assert np.array_equal(a, make_ramp(shmem.my_pe(), LARGE) + 3 * b)
    assert np.array_equal(result, (make_all_ramps(LARGE) + 4 * make_all_ramps(LARGE, 5)).ravel())


@pytest.mark.pes(3)
@pytest.mark.parametrize("difference", ["private memory", "no passes"])
def test_optimizer_one_pe_differs_result_is_correct(difference):
    differs = shmem.my_pe() == 1
    a, b, result = make_own_ramp(LARGE), make_own_ramp(LARGE, 5), np.zeros(LARGE * 3, np.int32)
    if differs and difference == "private memory":
        a, b = a.copy(), b.copy()
    with shmem.capture(optimize=not (differs and difference == "no passes")) as graph:
        record_steps(graph, a, b, result)
    graph.replay(times=2)
    assert np.array_equal(result, (make_all_ramps(LARGE) + 3 * make_all_ramps(LARGE, 5)).ravel())
    assert ("deliver" in graph.explain()) == (difference == "private memory")


def make_scale_kernel(factor):
    return shmem.kernel(elementwise=True)(lambda x: x * factor)


@pytest.mark.pes(2)
@pytest.mark.parametrize("differs", [None, "scalar", "kernel", "closure", "operands"])
def test_sink_allgather_applies_only_to_equal_expressions(differs):
    difference = differs if shmem.my_pe() == 1 else None
    a, b, out = make_own_ramp(LARGE), make_own_ramp(LARGE, 5), np.zeros(2 * LARGE, np.int32)
    with shmem.capture() as graph:
        x, y = (graph.temporary(out.size, "int32") for _ in range(2))
        shmem.allgather(x, a)
        shmem.allgather(y, b)
        kernels.scale(x, 4 if difference == "scalar" else 3, out=x)
        make_scale_kernel(7 if difference == "closure" else 2)(y, out=y)
        last = kernels.add if difference == "kernel" else kernels.subtract
        last(*((y, x) if difference == "operands" else (x, y)), out=out)
    graph.replay(times=2)
    x, y = make_all_ramps(LARGE).ravel(), make_all_ramps(LARGE, 5).ravel()
    expected = {"scalar": 4 * x - 2 * y, "kernel": 3 * x + 2 * y, "closure": 3 * x - 7 * y}
    assert np.array_equal(
        out, (expected | {"operands": 2 * y - 3 * x}).get(difference, 3 * x - 2 * y)
    )
    assert (f"count={2 * LARGE}" not in "".join(get_optimized_lines(graph))) == (differs is None)


@pytest.mark.pes(2)
@pytest.mark.parametrize("in_helper", [False, True])
def test_sink_allgather_random_kernel_is_not_rewritten(in_helper):
    def draw_noise():
        return np.random.rand()

    function = (lambda x: x + draw_noise()) if in_helper else (lambda x: x + np.random.random())
    noisy = shmem.kernel(elementwise=True)(function)
    out = np.zeros(2 * LARGE)
    with shmem.capture() as graph:
        gathered = graph.temporary(out.size)
        shmem.allgather(gathered, np.zeros(LARGE))
        noisy(gathered, out=out)
    graph.replay()
    first, second = shmem.allgather_object(out)
    assert np.all(first != second)


@pytest.mark.pes(2, 3)
def test_sink_allgather_put_before_first_gather_is_visible_to_second():
    rank, n_pes = shmem.my_pe(), shmem.n_pes()
    a, b = shmem.zeros(LARGE, np.int32), shmem.zeros(LARGE, np.int32)
    out, next_b = np.zeros(n_pes * LARGE, np.int32), shmem.ptr(b, (rank + 1) % n_pes)
    with shmem.capture() as graph:
        x, y = (graph.temporary(out.size, "int32") for _ in range(2))
        shmem.allgather(x, a)
        shmem.allgather(y, b)
        kernels.add(x, y, out=out)
    for iteration in range(1, 20):
        if iteration % n_pes == rank:
            time.sleep(0.002)
        next_b[:] = iteration
        graph.replay()
        assert np.all(out == iteration)
    assert get_optimized_names(graph) == "synchronize add synchronize deliver synchronize"


@pytest.mark.pes(2)
def test_sink_allgather_peer_read_before_gather_sees_old_result():
    rank, source, out = shmem.my_pe(), np.zeros(LARGE, np.int32), shmem.zeros(2 * LARGE, np.int32)
    with shmem.capture() as graph:
        gathered = graph.temporary(out.size, "int32")
        shmem.allgather(gathered, source)
        kernels.add(gathered, 1, out=out)
    graph.replay()
    shmem.barrier_all()
    source[:] = 5
    if rank:
        time.sleep(0.02)
        assert np.all(shmem.ptr(out, 0) == 1)
    graph.replay()
    assert np.all(out == 6)


@pytest.mark.pes(1)
def test_eliminate_copies_removes_only_copies_to_temporaries():
    a, user_array, out = make_own_ramp(10), np.zeros(10, np.int32), np.zeros(4, np.int32)
    with shmem.capture() as graph:
        first, second, unused = (graph.temporary(10, "int32") for _ in range(3))
        shmem.copy(first, a)
        shmem.copy(second, first)
        shmem.copy(unused, a)
        kernels.scale(second[3:7], 2, out=out)
        shmem.copy(user_array, a)
    graph.replay()
    assert get_optimized_lines(graph) == [
        "scale(count=4, dtype=int32); reads a3; writes a1",
        "copy(count=10, dtype=int32); reads a0; writes a2",
    ]
    assert np.array_equal(out, 2 * a[3:7]) and np.array_equal(user_array, a)


@pytest.mark.pes(1)
def test_eliminate_copies_swap_through_temporary_keeps_old_value():
    a, b = make_own_ramp(LARGE), make_own_ramp(LARGE, 5)
    with shmem.capture() as graph:
        old = graph.temporary(LARGE, "int32")
        shmem.copy(old, a)
        shmem.copy(a, b)
        shmem.copy(b, old)
    graph.replay(times=3)
    assert np.array_equal(a, make_ramp(0, LARGE, 5)) and np.array_equal(b, make_ramp(0, LARGE))


@pytest.mark.pes(1, 2)
@pytest.mark.parametrize("count", [1, LARGE, 300_007])  # the last runs on several threads
def test_fuse_elementwise_mixed_dtypes_form_one_loop(count):
    a, out = make_own_ramp(count), np.zeros(count * shmem.n_pes(), np.int16)
    with shmem.capture() as graph:
        gathered, wide = graph.temporary(out.size, "int32"), graph.temporary(out.size, "float64")
        shmem.allgather(gathered, a)
        kernels.cast(gathered, out=wide)
        kernels.scale(wide, 1 / 128, out=wide)
        kernels.cast(wide, out=out)
    graph.replay()
    (loop,) = (line for line in get_optimized_lines(graph) if line.startswith("tile by tile"))
    assert " t1" not in loop and ("reads t0" in loop) == (count == 1)
    assert np.array_equal(out, (make_all_ramps(count) / 128).astype(np.int16).ravel())


@pytest.mark.pes(3)
@pytest.mark.parametrize("name", ["alltoall", "gather", "scatter", "broadcast"])
def test_forward_remote_reads_any_data_movement_is_elided(name):
    rank, blocks = shmem.my_pe(), make_all_ramps(3 * LARGE).reshape(3, 3, LARGE)
    expected = {
        "alltoall": blocks[:, rank],
        "gather": blocks,
        "scatter": blocks[1, rank],
        "broadcast": blocks[1],
    }[name].ravel()
    source, out = make_own_ramp(3 * LARGE), np.zeros(expected.size - 5, np.int32)
    receives = name != "gather" or rank == 1
    with shmem.capture() as graph:
        received = graph.temporary(expected.size, "int32")
        getattr(shmem, name)(received, source, *[1] * (name != "alltoall"))
        if receives:
            kernels.add(received[5:], received[:-5], out=out)
    graph.replay()
    if receives:
        assert get_optimized_names(graph) == "synchronize add synchronize"
        assert np.array_equal(out, expected[5:] + expected[:-5])


@pytest.mark.pes(2)
def test_forward_remote_reads_overwritten_source_keeps_gather():
    a = make_own_ramp(LARGE)
    with shmem.capture() as graph:
        both = graph.temporary((2, LARGE), "int32")
        shmem.allgather(both, a)
        kernels.add(both[0], both[1], out=a)
    graph.replay(times=2)
    assert get_optimized_names(graph) == "synchronize deliver synchronize add"
    assert np.array_equal(a, 2 * make_all_ramps(LARGE).sum(axis=0))


@pytest.mark.pes(2, 5)
@pytest.mark.parametrize(
    ("make", "in_place", "sync_count"),
    [(np.array, False, 1), (np.array, True, 1), (shmem.array, False, 2), (shmem.array, True, 3)],
)
def test_merge_syncs_independent_small_collectives_share_syncs(make, in_place, sync_count):
    sources = make_own_ramp(96, make=make).reshape(32, 3)
    targets = sources if in_place else make(np.zeros_like(sources))
    with shmem.capture() as graph:
        for target, source in zip(targets, sources, strict=True):
            shmem.allreduce(target, source)
    for offset in range(4):
        sources.flat = make_ramp(shmem.my_pe(), 96, offset)
        graph.replay()
        assert np.array_equal(targets.ravel(), make_all_ramps(96, offset).sum(axis=0))
    assert get_optimized_names(graph).count("synchronize") == sync_count
    assert get_optimized_names(graph).count("deliver") == 32


@pytest.mark.pes(2)
def test_merge_syncs_full_staging_buffer_starts_new_group():
    sources = make_own_ramp(600_000, make=np.array).reshape(600, 1000)
    targets = np.zeros_like(sources)
    with shmem.capture() as graph:
        for target, source in zip(targets, sources, strict=True):
            shmem.allreduce(target, source)
    graph.replay(times=2)
    assert 1 < get_optimized_names(graph).count("synchronize") < 30
    assert np.array_equal(targets.ravel(), make_all_ramps(600_000).sum(axis=0))


@pytest.mark.pes(2)
def test_merge_syncs_dependent_collectives_are_not_grouped():
    a = make_own_ramp(3)
    with shmem.capture() as graph:
        for _ in range(3):
            shmem.allreduce(a, a)
    graph.replay()
    assert get_optimized_names(graph) == "allreduce allreduce allreduce"
    assert np.array_equal(a, 4 * make_all_ramps(3).sum(axis=0))


@pytest.mark.pes(3)
def test_merge_syncs_closing_sync_merges_with_next_opening_sync():
    a, part, total = make_own_ramp(3 * LARGE), make_own_ramp(LARGE), make_own_ramp(3 * LARGE)
    with shmem.capture() as graph:
        shmem.reduce_scatter(part, a)
        kernels.scale(part, 2, out=part)
        shmem.allgather(total, part)
        shmem.barrier_all()
        shmem.barrier_all()
    graph.replay()
    assert get_optimized_names(graph) == "synchronize deliver scale synchronize deliver barrier"
    assert np.array_equal(total, 2 * make_all_ramps(3 * LARGE).sum(axis=0))


@pytest.mark.pes(2)
def test_merge_syncs_pushed_result_keeps_sync_before_use():
    a, total, small = make_own_ramp(LARGE), make_own_ramp(LARGE), np.zeros(2, np.int32)
    with shmem.capture() as graph:
        shmem.allreduce(total, a)
        kernels.scale(total, 3, out=total)
        shmem.allreduce(a, total)
        shmem.allreduce(small, a[:2])
    graph.replay()
    assert get_optimized_names(graph) == (
        "synchronize deliver synchronize scale synchronize deliver synchronize allreduce"
    )
    assert np.array_equal(a, 6 * make_all_ramps(LARGE).sum(axis=0)) and np.array_equal(
        small, 2 * a[:2]
    )


@pytest.mark.pes(2)
@pytest.mark.parametrize("fence", ["host_call", "a peer's copy"])
def test_merge_syncs_fence_on_one_pe_prevents_grouping(fence):
    arrays, symmetric = np.ones((4, 1), np.int32), make_own_ramp(1)
    with shmem.capture() as graph:
        shmem.allreduce(arrays[0], arrays[1])
        if shmem.my_pe() == 1 and fence == "host_call":
            shmem.host_call(arrays[3].fill, 10)
        elif shmem.my_pe() == 1:
            shmem.copy(shmem.ptr(symmetric, 0), arrays[0])
        shmem.allreduce(arrays[2], arrays[3])
    graph.replay()
    assert "deliver" not in get_optimized_names(graph)
    assert arrays[2] == (11 if fence == "host_call" else 2)
    assert fence == "host_call" or shmem.my_pe() == 1 or symmetric == 2


@pytest.mark.pes(2, 3)
@pytest.mark.parametrize("in_place", [False, True])
def test_merge_syncs_grouped_collectives_still_order_rma(in_place):
    """A put before the first is visible to the last. After the last, all PEs have the first."""
    rank, n_pes = shmem.my_pe(), shmem.n_pes()
    sources = shmem.zeros((4, 1), np.int64)
    targets = sources if in_place else shmem.zeros((4, 1), np.int64)
    next_sources, next_targets = (shmem.ptr(x, (rank + 1) % n_pes) for x in (sources, targets))
    with shmem.capture() as graph:
        for target, source in zip(targets, sources, strict=True):
            shmem.allreduce(target, source)
    for iteration in range(1, 60):
        sources[0] = iteration
        if iteration % n_pes == rank:
            time.sleep(0.002)  # the other PEs wait in the graph, and may sleep there
        next_sources[3] = iteration
        graph.replay()
        assert next_targets[0] == targets[3] == n_pes * iteration
        shmem.barrier_all()
    assert get_optimized_names(graph).count("deliver") == 4


@pytest.mark.pes(3)
def test_replay_different_rewritten_graphs_raise_mismatch():
    team = shmem.Team.from_pes([2, 0]) if shmem.my_pe() != 1 else None
    arrays, graphs = shmem.zeros((2, 8, 4)), []
    with pytest.raises(shmem.MismatchError, match="different graphs"):
        for rows in arrays if team else ():
            with shmem.capture() as graph:
                for index in range(4):
                    shmem.allreduce(rows[index], rows[4 + index], team=team)
            graph.replay()
            assert "deliver" in get_optimized_names(graph)
            graphs.append(graph)
        if team:
            graphs[team.my_pe()].replay()
        shmem.barrier_all()


@pytest.mark.pes(2)
def test_replay_rewritten_graph_with_finalized_peer_raises_peer_error():
    a, b, result = make_own_ramp(LARGE), make_own_ramp(LARGE), np.zeros(2 * LARGE, np.int32)
    with shmem.capture() as graph:
        record_steps(graph, a, b, result)
    graph.replay()
    if shmem.my_pe() == 0:
        with pytest.raises(shmem.PeerError, match=r"PE 1.*allgather|allgather.*PE 1"):
            graph.replay()


@pytest.mark.pes(2)
def test_explain_on_one_pe_does_not_communicate():
    a, b, result = make_own_ramp(LARGE), make_own_ramp(LARGE), np.zeros(2 * LARGE, np.int32)
    with shmem.capture() as graph:
        record_steps(graph, a, b, result)
    if shmem.my_pe() == 0:
        assert "if all PEs allow" in graph.explain() and "sync " not in graph.explain(program=True)
        assert get_optimized_names(graph) == DEMO
    graph.replay()
    if shmem.my_pe() == 1:
        assert "if all PEs allow" not in graph.explain()
        assert graph.explain(program=True).count(" sync ") == 3


def get_committed_bytes():
    """Return the committed bytes of the job's segment."""
    for number in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{number}"
        if os.path.exists(path) and os.stat(path).st_size > 1 << 30:
            return os.stat(path).st_blocks * 512
    raise AssertionError("the segment is not open")


@pytest.mark.pes(1)
def test_replay_elided_temporaries_release_their_pages():
    count = 1 << 20
    a, b, result = make_own_ramp(count), make_own_ramp(count), np.zeros(count, np.int32)
    before = get_committed_bytes()
    with shmem.capture() as graph:
        record_steps(graph, a, b, result)
    assert get_committed_bytes() - before >= 3 * a.nbytes
    graph.replay()
    assert get_committed_bytes() - before < a.nbytes // 10


@pytest.mark.pes(2)
def test_optimizer_2000_operations_are_merged():
    a, total = make_own_ramp(4), np.zeros(4, np.int32)
    with shmem.capture() as graph:
        parts = graph.temporary((1000, 4), "int32")
        for part in parts:
            shmem.allreduce(part, a)
        for part in parts:
            kernels.add(total, part, out=total)
    graph.replay()
    assert np.array_equal(total, 1000 * make_all_ramps(4).sum(axis=0))
    assert len(get_optimized_lines(graph)) < 1100
