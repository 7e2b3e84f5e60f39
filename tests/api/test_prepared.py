"""CommQueue: the formulas of its rounds, and the rules of commit and wait."""

import random
import threading
import time

import numpy as np
import pytest
from collective_cases import (
    LAYOUTS,
    expected_target,
    fill_array,
    make_values,
    make_view,
    reduce_in_order,
    use_small_tuning,
)

import shmem
from shmem.job.lifecycle import get_current_job

pytestmark = pytest.mark.multi_host(3)


def make_arrays(rng, pools, sizes):
    """Return a target and a source, usually in the heap and contiguous."""
    layouts = rng.choices(["contiguous"] * 8 + LAYOUTS, k=2)
    pool = pools[rng.random() < 0.85]
    return [make_view(pool[role], "int32", sizes[role], layouts[role]) for role in (0, 1)]


def make_pools():
    return np.empty((2, 1 << 20), np.uint8), shmem.empty((2, 1 << 20), np.uint8)


def check_rounds(handle, repeat, target, source, sent, received):
    """`sent(k)` and `received(k)` return (indices, values). Sources are filled just in time."""
    target[...], source[...] = -1, -2
    expected = np.full(target.size, -1)
    for index in range(repeat):
        np.put(source, *sent(index))
        assert handle.query() == index
        handle.commit()
        handle.wait()
        source[...] = -2
        np.put(expected, *received(index))
        assert np.array_equal(target.reshape(-1), expected)
    assert handle.query() == repeat


def check_fixed_counts(queue, name, count, repeat, gap, own, pools):
    my_pe, n = shmem.my_pe(), shmem.n_pes()
    stride = count * repeat + gap
    n_targets = n if name in ("allgather", "alltoall") else 1
    n_sources = n if name in ("reduce_scatter", "alltoall") else 1
    sizes = [(blocks - 1) * stride + count * repeat for blocks in (n_targets, n_sources)]
    target, source = make_arrays(own, pools, sizes)
    options = {"stride": stride if gap else 0} if name != "allreduce" else {}
    skip = name in ("allgather", "alltoall") and own.random() < 0.3
    options.update({"skip_local_copy": True} if skip else {})

    def get_indices(blocks, index):
        return np.arange(blocks)[:, None] * stride + index * count + np.arange(count)

    def sent(index):
        return get_indices(n_sources, index), make_values("int32", n_sources * count, my_pe, index)

    def received(index):
        sources = [make_values("int32", n_sources * count, pe, index) for pe in range(n)]
        blocks = expected_target(
            name, sources, my_pe, 0, lambda parts: reduce_in_order(parts, "sum")
        )
        if skip:
            blocks.reshape(n, count)[my_pe] = -1
        return get_indices(n_targets, index), blocks

    handle = getattr(queue, name)(target, source, count, repeat=repeat, **options)
    check_rounds(handle, repeat, target, source, sent, received)


@pytest.mark.pes(1, 2, 3, 5)
def test_fixed_count_rounds_match_numpy(monkeypatch):
    use_small_tuning(monkeypatch)
    shared, own, pools = random.Random(0), random.Random(shmem.my_pe()), make_pools()
    with shmem.CommQueue() as queue:
        for name in ("allgather", "alltoall", "allreduce", "reduce_scatter"):
            for count in (0, 3, 400, 4500):
                repeat, gap = shared.choice((1, 3)), shared.choice((0, 5))
                check_fixed_counts(queue, name, count, repeat, gap, own, pools)


def check_variable_counts(queue, counts, explicit, skip, own, pools):
    my_pe, n, repeat = shmem.my_pe(), shmem.n_pes(), 3
    rows = counts[my_pe], counts[:, my_pe]
    starts = [repeat * (row.cumsum() - row) for row in rows]
    if explicit:  # backwards, with gaps
        starts = [(repeat * row + 1)[::-1].cumsum()[::-1] - repeat * row for row in rows]
    source_size, target_size = (repeat * row.sum() + n for row in rows)
    target, source = make_arrays(own, pools, [(target_size,), (source_size,)])

    def part(side, index, pes, get_block_key):
        indices = [
            starts[side][pe] + index * rows[side][pe] + np.arange(rows[side][pe]) for pe in pes
        ]
        blocks = [
            make_values("int32", counts[get_block_key(pe)], *get_block_key(pe)) + index
            for pe in pes
        ]
        return [np.concatenate([np.zeros(0, int), *chunks]) for chunks in (indices, blocks)]

    senders = [pe for pe in range(n) if not (skip and pe == my_pe)]
    displacements = starts if explicit else ()
    check_rounds(
        queue.alltoallv(target, source, *rows, *displacements, repeat=3, skip_local_copy=skip),
        repeat,
        target,
        source,
        lambda index: part(0, index, range(n), lambda pe: (my_pe, pe)),
        lambda index: part(1, index, senders, lambda pe: (pe, my_pe)),
    )


@pytest.mark.pes(1, 2, 5)
def test_alltoallv_rounds_match_numpy(monkeypatch):
    use_small_tuning(monkeypatch)
    n, own, pools = shmem.n_pes(), random.Random(shmem.my_pe()), make_pools()
    shared = np.random.default_rng(0)
    with shmem.CommQueue() as queue:
        for scale in (1, 100, 1500):
            for explicit in (False, True):
                counts = scale * shared.integers(0, 4, (n, n))
                check_variable_counts(queue, counts, explicit, own.random() < 0.3, own, pools)


@pytest.mark.pes(3)
@pytest.mark.parametrize("count", [2, 2000])
def test_rounds_in_place_are_correct(count, monkeypatch):
    use_small_tuning(monkeypatch)
    my_pe, data = shmem.my_pe(), shmem.empty((3, 2 * count), "int32")
    sources = [make_values("int32", data.size, pe).reshape(data.shape) for pe in range(3)]
    with shmem.CommQueue() as queue:
        for prepare, target, source, expected in [
            (queue.allgather, data, data[my_pe], [sources[pe][pe] for pe in range(3)]),
            (queue.reduce_scatter, data[my_pe], data, sum(sources)[my_pe]),
            (queue.allreduce, data[0], data[0], sum(sources)[0]),
        ]:
            fill_array(data, sources[my_pe])
            handle = prepare(target, source, count, repeat=2, commit=True)
            handle.wait()
            handle.wait()
            assert np.array_equal(target, expected)


@pytest.mark.pes(2)
def test_handles_sharing_program_keep_own_arrays_and_counts():
    pe, expected = shmem.my_pe(), []
    with shmem.CommQueue() as queue:
        blocker = queue.batch_write([])
        for count in range(1, 40):
            total, exchanged = np.zeros(count, "int32"), np.zeros(2 * count, "int32")
            queue.allreduce(total, make_values("int32", count, pe).copy(), count, commit=True)
            counts = [count, count]
            queue.alltoallv(exchanged, np.full(2 * count, pe, "int32"), counts, counts, commit=True)
            expected.append(
                (total, make_values("int32", count, 0) + make_values("int32", count, 1))
            )
            expected.append((exchanged, np.repeat([0, 1], count)))
        blocker.commit()
    assert all(np.array_equal(*pair) for pair in expected)


@pytest.mark.pes(2)
def test_committed_rounds_progress_while_caller_computes():
    target, source = np.zeros(3), np.ones(3)
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(target, source, 1, repeat=3)
        for index in range(3):
            assert not target[index:].any()
            handle.commit()
            deadline = time.monotonic() + 30
            while target[index] != 2:  # pure Python, with no call into the runtime
                assert time.monotonic() < deadline


@pytest.mark.pes(2)
def test_queue_is_independent_of_its_team_and_other_queues():
    pe, totals = shmem.my_pe(), np.zeros((3, 1))
    with shmem.CommQueue() as first, shmem.CommQueue() as second:
        handles = [
            queue.allreduce(totals[index], np.array([index + 1.0]), 1)
            for index, queue in enumerate((first, second))
        ]
        handles[pe].commit()
        shmem.allreduce(totals[2], np.array([3.0]))
        assert [handle.query() for handle in handles] == [0, 0]
        shmem.barrier_all()
        handles[1 - pe].commit()
    assert totals.tolist() == [[2], [4], [6]]


@pytest.mark.pes(2)
def test_queue_commit_wait_and_close_keep_order():
    target, source = np.zeros((2, 2)), np.ones(2)
    with shmem.CommQueue() as queue:
        first = queue.allreduce(target[0], source, 1, repeat=2)
        second = queue.allreduce(target[1], source, 1, repeat=2, commit=True)
        assert (first.id, second.id) == (0, 1)
        with pytest.raises(ValueError, match="never end"):
            first.wait()
        with pytest.raises(ValueError, match="after handle 0"):
            second.wait()
        with pytest.raises(ValueError, match="all 2 rounds"):
            second.commit()
        first.commit()
        first.wait()
        with pytest.raises(ValueError, match="never end"):
            first.wait()
        assert second.query() == 0
    assert target.tolist() == [[2, 0], [2, 2]]
    assert (first.query(), second.query()) == (1, 2)
    second.wait()
    for call in (first.commit, lambda: queue.allreduce(target, source, 1)):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.pes(2)
def test_prepare_with_invalid_arguments_consumes_no_id():
    target, source, one = np.zeros(8), np.ones(8), [1, 1]
    with shmem.CommQueue() as queue:
        for message, call, arguments, options in [
            ("repeat must be from 1", queue.allreduce, (1,), {"repeat": 0}),
            ("count must be from 0", queue.allreduce, (-1,), {}),
            ("stride must be from 0", queue.allgather, (1, -1), {}),
            ("op must be", queue.allreduce, (1, "mean"), {}),
            ("overlap at a stride of 3", queue.allgather, (2, 3, 2), {}),
            ("overlap at a stride of 1", queue.alltoall, (2, 1), {}),
            ("target has 8 elements but needs 9", queue.allreduce, (3,), {"repeat": 3}),
            ("target has 8 elements but needs 9", queue.allgather, (1, 7, 2), {}),
            ("source has 8 elements but needs 10", queue.reduce_scatter, (5,), {}),
            ("in the source", queue.alltoallv, (one, one), {"repeat": 5}),
            ("in the target", queue.alltoallv, (one, one, None, [0, 7]), {"repeat": 2}),
            ("overlap at row 1", queue.alltoallv, (one, one, None, [0, 1]), {"repeat": 2}),
        ]:
            with pytest.raises(ValueError, match=message):
                call(target, source, *arguments, **options)
        with pytest.raises(ValueError, match="overlaps the source"):
            queue.allreduce(target[1:], target, 2)
        with pytest.raises(TypeError, match="needs recv_counts"):
            queue.alltoallv(target, source, one, None)
        for call in (lambda: queue.allreduce(target, source, 1), lambda: queue.batch_write([])):
            with shmem.capture(), pytest.raises(shmem.CaptureError):
                call()
        assert queue.allreduce(target, source, 8, "max", commit=True).id == 0
    assert (target == 1).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("differing", ["count", "stride", "repeat", "commits", "one commit"])
def test_mismatched_rounds_raise(differing):
    pe, count = shmem.my_pe(), 10_000
    target, source = shmem.zeros(8 * count), shmem.ones(8 * count)
    with pytest.raises(shmem.MismatchError), shmem.CommQueue() as queue:
        if differing == "count":
            queue.alltoall(target, source, count + pe, commit=True)
        elif differing == "stride":
            queue.alltoall(target, source, count, count + pe, commit=True)
        elif differing == "repeat":
            for repeat in (1 + pe, 2 - pe):
                queue.allreduce(target, source, count, repeat=repeat, commit=True)
        else:
            handles = [queue.allreduce(target, source, count) for _ in range(2)]
            if differing == "commits" or pe == 0:
                handles[pe].commit()
    assert not target.any()


@pytest.mark.pes(2)
def test_queue_close_after_exception_preserves_exception():
    with (
        pytest.raises(shmem.MismatchError if shmem.my_pe() else KeyError),
        shmem.CommQueue() as queue,
    ):
        if shmem.my_pe() == 0:
            raise KeyError
        queue.allreduce(np.zeros(1), np.ones(1), 1, commit=True).wait()


@pytest.mark.pes(3)
def test_batch_write_updates_targets():
    pe, receive_buffer = shmem.my_pe(), shmem.full((3, 4), -1, int)
    source = np.zeros(4, int)
    with shmem.CommQueue(shmem.Team.from_pes([2, 1, 0])) as queue:
        for message, writes in [
            (
                "two writes overlap",
                [(receive_buffer[0], source, 1), (receive_buffer[:, 3], source[:3], 1)],
            ),
            ("target has 3 elements", [(receive_buffer[:, 0], source, 1)]),
            ("not in the symmetric heap", [(source.copy(), source, 1)]),
            ("pe must be from 0 to 2", [(receive_buffer[0], source, 3)]),
        ]:
            with pytest.raises(ValueError, match=message):
                queue.batch_write(writes)
        if pe == 0:  # alone, so that the PEs' ids differ from here on
            handle = queue.batch_write(
                [
                    (receive_buffer[0], source, 0),
                    (receive_buffer[1, ::2], source[:2], 0),
                    (receive_buffer[1, 1::2], source[2:], 0),
                ]
            )
            source[:] = 1, 2, 3, 4
            handle.commit()
        queue.allreduce(np.zeros(1), np.ones(1), 1, commit=True).wait()
        written = [[1, 2, 3, 4], [1, 3, 2, 4], [-1] * 4]
        assert receive_buffer.tolist() == (written if pe == 2 else [[-1] * 4] * 3)


@pytest.mark.pes(2)
def test_free_waits_for_committed_rounds_and_raises_before_commit():
    target, source = np.zeros(4), shmem.ones(4)
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(target, source, 4)
        with pytest.raises(ValueError, match="waits for a commit"):
            shmem.free(source)
        handle.commit()
        shmem.free(source)
        assert (target == 2).all()


@pytest.mark.pes(2)
def test_queue_close_leaks_no_thread_or_communicator():
    job = get_current_job()
    shmem.CommQueue().close()  # creates the job's count of pending work
    before = threading.active_count(), len(job.comms), len(job.background)
    for _ in range(10):
        with pytest.raises(KeyError), shmem.CommQueue() as queue:
            queue.allreduce(np.zeros(1), np.ones(1), 1)
            raise KeyError
    assert (threading.active_count(), len(job.comms), len(job.background)) == before
    shmem.CommQueue().allreduce(np.zeros(1), np.ones(1), 1)
    shmem.finalize()
    assert threading.active_count() <= before[0]


@pytest.mark.pes(2)
def test_inline_rounds_with_late_peer_are_offloaded():
    pe, source = shmem.my_pe(), np.arange(50.0)
    targets = np.zeros((3, 50))
    large = np.ones(100_000)
    with shmem.CommQueue() as queue:
        if pe:
            shmem.barrier_all()
        handles = [queue.allreduce(targets[0], source, 1, repeat=50)]
        queue.allreduce(large, large, large.size, commit=True)
        handles += [queue.allreduce(target, source, 1, repeat=50) for target in targets[1:]]
        for handle in handles[::-1] * 50:
            handle.commit()
        if pe:
            for handle in handles * 50:
                handle.wait()
        else:
            shmem.barrier_all()
        shmem.barrier_all()  # PE 0 blocks here while PE 1 needs its rounds
    assert (targets == 2 * source).all() and (large == 2).all()


@pytest.mark.pes(2)
def test_wait_runs_no_later_handle():
    pe, totals = shmem.my_pe(), np.ones((3, 1))
    with shmem.CommQueue() as queue:
        handles = [queue.allreduce(total, total, 1, commit=not pe) for total in totals]
        if pe:
            handles[0].commit()
            handles[1].commit()
        handles[1].wait()
        shmem.barrier_all()
        if pe:
            handles[2].commit()
    assert (totals == 2).all()


@pytest.mark.pes(1, 3)
def test_restart_repeats_rounds_on_current_contents():
    pe, n = shmem.my_pe(), shmem.n_pes()
    with shmem.CommQueue() as queue:
        # Inline rounds, rounds on the queue's thread, and rounds that pack their source.
        for count, step in ((3, 1), (40_000, 1), (3, 2)):
            target, source = np.zeros(2 * count, int), np.zeros(2 * count * step, int)[::step]
            handle = queue.allreduce(target, source, count, repeat=2)
            other = queue.batch_write([], commit=True)
            for iteration in range(20):
                target[:], source[:] = -1, np.arange(2 * count) + iteration * pe
                if iteration:
                    handle.restart()
                    other.restart(commit=True)
                assert handle.query() == 0
                handle.commit()
                handle.wait()
                assert (target[count:] == -1).all()
                handle.commit()
                other.wait()
                assert (handle.query(), other.id - handle.id) == (2, 1)
                assert np.array_equal(target, n * np.arange(2 * count) + iteration * sum(range(n)))


@pytest.mark.pes(2)
def test_restart_waits_for_committed_rounds_and_rejects_misuse():
    values, freed = np.ones(1), shmem.ones(1)
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(values, values, 1)
        with pytest.raises(ValueError, match="only 0 of the 1 rounds of handle 0"):
            handle.restart()
        handle.commit()
        for _ in range(9):
            handle.restart(commit=True)
        stale = queue.allreduce(freed, freed, 1, commit=True)
        shmem.free(freed)
        with pytest.raises(ValueError, match="array of handle 1 was freed"):
            stale.restart()
    assert values[0] == 2**10
    with pytest.raises(ValueError, match="closed"):
        handle.restart()


@pytest.mark.pes(2)
def test_restart_of_different_handles_raises_mismatch():
    targets = np.zeros((2, 1))
    with pytest.raises(shmem.MismatchError), shmem.CommQueue() as queue:
        handles = [queue.allreduce(target, np.ones(1), 1, commit=True) for target in targets]
        handles[1].wait()
        targets[:] = -1
        handles[shmem.my_pe()].restart(commit=True)
    assert (targets == -1).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("waits", [True, False])
def test_captured_restart_runs_at_each_replay(waits):
    pe, (target, source, result) = shmem.my_pe(), np.zeros((3, 4))
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(target, source, 4, commit=True)
        handle.wait()
        with shmem.capture() as graph:
            handle.restart()
            handle.commit()
            if waits:
                handle.wait()
            shmem.copy(result, target)
        for iteration in range(3):
            source[:] = iteration + pe
            time.sleep(0.002 * pe)
            graph.replay()
            assert (result == 2 * iteration + 1).all()


@pytest.mark.pes(2)
def test_repeated_prepare_uses_own_arrays_and_rechecks_overlap():
    pe, data = shmem.my_pe(), np.zeros((4, 6))
    with shmem.CommQueue() as queue:
        for row in data:
            row[2 * pe : 2 * pe + 2] = pe + 1
            queue.allgather(row, row[2 * pe : 2 * pe + 2], 2, commit=True).wait()
        with pytest.raises(ValueError, match="overlaps the source"):
            queue.allgather(data[0], data[0, 1:3], 2, commit=True)
    assert data.tolist() == [[1, 1, 2, 2, 0, 0]] * 4
