"""`realloc`, and the calls that OpenSHMEM 1.6 added."""

import itertools

import numpy as np
import pytest
from openshmem_paths import both_paths, local_pes

import shmem


def get_block_indices(stride, bsize, nblocks):
    return [block * stride + index for block in range(nblocks) for index in range(bsize)]


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
@both_paths
def test_block_transfers_move_only_the_blocks():
    my_pe, left, right = local_pes()
    symmetric = shmem.empty(24, "i4")
    for (tst, sst, bsize), nblocks, step in itertools.product(
        [(1, 2, 1), (3, 3, 3), (5, 3, 2), (4, 7, 4), (2, 2, 0)], [None, 0, 2], [1, 2]
    ):
        view, local = symmetric[::step], np.arange(12, dtype="i4") + 100 * my_pe
        count = nblocks
        if nblocks is None:
            count = min((view.size - bsize) // tst, (12 - bsize) // sst) + 1
        targets, sources = (get_block_indices(stride, bsize, count) for stride in (tst, sst))
        symmetric[:] = -1
        shmem.barrier_all()
        shmem.ibput(view, local, right, tst, sst, bsize, nblocks)
        shmem.barrier_all()
        expected = np.full(24, -1)
        expected[::step][targets] = np.array(sources) + 100 * left
        assert symmetric.tolist() == expected.tolist()
        fetched, expected = np.full(12, -2, "i4"), np.full(12, -2)
        shmem.ibget(fetched, view, right, sst, tst, bsize, nblocks)
        expected[sources] = local[sources]
        assert fetched.tolist() == expected.tolist()
        shmem.barrier_all()
    with pytest.raises(ValueError, match="ibput: sst must be from 3"):
        shmem.ibput(symmetric, local, right, 3, 2, 3)
    with pytest.raises(ValueError, match="ibget: target has 12 elements but needs 13"):
        shmem.ibget(local, symmetric, right, 5, 5, 3, 3)
    shmem.free(symmetric)


@pytest.mark.multi_host(3)
@pytest.mark.pes(3)
def test_calls_run_on_contexts_and_in_graphs():
    my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
    inbox, signal, sums = shmem.zeros(5, int), shmem.new_signal(), np.zeros((2, 2), int)
    source = np.arange(4) + 10 * my_pe
    with shmem.TEAM_WORLD.split_strided(n_pes - 1, -1) as team, team.create_ctx() as ctx:
        ctx.session_start(shmem.CTX_SESSION_BATCH, {"total_ops": 3})
        with shmem.capture() as graph:
            shmem.ibput(inbox, source, my_pe, 3, 2, 2, ctx=ctx)
            shmem.signal_set(signal, 7, my_pe, ctx)
            shmem.signal_add(signal, my_pe, my_pe, ctx)
            ctx.pe_quiet([my_pe])
            shmem.sum_inscan(sums[0], source, 2)
            shmem.sum_exscan(sums[1], source, 2)
            shmem.barrier_all()
        source += 1
        graph.replay()
        ctx.session_stop()
        mirror = n_pes - 1 - my_pe
        assert inbox.tolist() == [10 * mirror + x if x else 0 for x in (1, 2, 0, 3, 4)]
        assert signal[0] == 7 + mirror
        expected = [
            [sum(10 * pe + x for pe in range(stop)) for x in (1, 2)] for stop in (my_pe + 1, my_pe)
        ]
        assert sums.tolist() == expected
        assert np.shares_memory(shmem.team_ptr(inbox, mirror, team), inbox)
        graph.close()
        shmem.barrier_all()
    assert shmem.team_ptr(inbox, 0, shmem.TEAM_INVALID) is None
    shmem.CTX_INVALID.session_start()
    shmem.CTX_INVALID.pe_quiet(0)
    for pes in (0, [], np.arange(n_pes), np.array(1)):
        shmem.pe_quiet(pes)
    for error_type, message, call in [
        (ValueError, "pe_quiet: an entry of pes", lambda: shmem.pe_quiet(np.array([0, n_pes]))),
        (ValueError, "session_start: options", lambda: shmem.session_start(2)),
        (TypeError, "unknown option 'ops'", lambda: shmem.session_start(0, {"ops": 1})),
        (ValueError, "signal_add: pe", lambda: shmem.signal_add(signal, 1, -1)),
        (ValueError, "^p: pe", lambda: shmem.p(signal, 1, -1)),
        (ValueError, "^g: source is not in the symmetric", lambda: shmem.g(np.ones(1), 0)),
    ]:
        with pytest.raises(error_type, match=message):
            call()
    assert shmem.query_initialized()


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
def test_realloc_keeps_leading_bytes_and_frees_old_allocation():
    my_pe, left, right = local_pes()
    old = shmem.full((2, 3), my_pe, "i2", "F")
    shmem.put(old[:, 0], np.array([5, 6], "i2") + my_pe, right)
    new = shmem.realloc(old, (2, 5))
    assert (new.dtype, new.flags.fnc, shmem.addr_accessible(old, 0)) == ("i2", True, False)
    assert new[:, :3].tolist() == [[5 + left, my_pe, my_pe], [6 + left, my_pe, my_pe]]
    assert shmem.g(new[1, 2:3], right) == right
    with pytest.raises(shmem.HeapError):
        shmem.realloc(new, 1 << 55)
    with pytest.raises(ValueError, match="whole contiguous allocation of 20 bytes"):
        shmem.realloc(new[:, :2], 3)
    new = shmem.realloc(new, 1)
    assert new.tolist() == [5 + left]
    shmem.free(new)

    memory = shmem.realloc(None, 3)
    memory[:] = b"abc"
    memory = shmem.realloc(memory, 100)
    assert (len(memory), memory[:3]) == (100, b"abc")
    assert shmem.realloc(memory, 0) is shmem.realloc(None, 0) is None
    assert not shmem.addr_accessible(memory, 0)
