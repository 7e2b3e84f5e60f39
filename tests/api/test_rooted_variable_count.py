"""gatherv and scatterv."""

import numpy as np
import pytest
from collective_cases import get_tuning, make_values

import shmem
from shmem.abi.state import process

pytestmark = pytest.mark.multi_host(3)


def make_blocks(scale):
    """Return one block per PE, with rows of two elements. That of PE 1 is empty."""
    counts = [0 if pe == 1 else scale + pe for pe in range(shmem.n_pes())]
    return counts, [make_values("int32", 2 * n, pe).reshape(n, 2) for pe, n in enumerate(counts)]


@pytest.mark.pes(1, 3)
def test_gatherv_and_scatterv_from_each_root_are_correct():
    pe = shmem.my_pe()
    for scale in (1, get_tuning().tile // 4):
        counts, blocks = make_blocks(scale)
        whole = np.concatenate(blocks)
        for root in range(shmem.n_pes()):
            for given in (None, counts):
                target = np.full((len(whole) + 1, 2), -1, "int32") if pe == root else None
                received = shmem.gatherv(target, blocks[pe], root, given)
                if pe == root:
                    assert received.tolist() == counts
                    assert np.array_equal(target[:-1], whole) and (target[-1] == -1).all()
                else:
                    assert received is None
            target = np.full((counts[pe] + 1, 2), -1, "int32")
            arguments = (whole, counts) if pe == root else (None, None)
            assert shmem.scatterv(target, *arguments, root) == counts[pe]
            assert np.array_equal(target[:-1], blocks[pe]) and (target[-1] == -1).all()


@pytest.mark.pes(3)
def test_gatherv_and_scatterv_with_displacements_take_the_fast_path():
    pe, hits = shmem.my_pe(), process.alltoallv_hits
    for _ in range(2):
        gathered, part = np.full(7, -1), np.full(2, -1)
        shmem.gatherv(gathered, np.full(pe, 10 + pe), 1, [0, 1, 2], [6, 4, 0])
        shmem.scatterv(part, np.arange(7), [2, 1, 2], 1, [5, 0, 0])
        assert pe != 1 or gathered.tolist() == [12, 12, -1, -1, 11, -1, -1]
        assert part.tolist() == [[5, 6], [0, -1], [0, 1]][pe]
    assert process.alltoallv_hits >= hits + 2


@pytest.mark.pes(3)
def test_gatherv_and_scatterv_on_stream_and_in_graph_read_counts_when_they_run():
    pe, stream = shmem.my_pe(), shmem.Stream()
    counts, source, part, gathered = (
        np.array([1, 2, 3]),
        np.arange(6),
        np.zeros(3, int),
        np.zeros(9, int),
    )
    with shmem.capture() as graph:
        count = shmem.scatterv(part, source, counts, 0)
        shmem.gatherv(gathered, part[: pe + 1], 2)
    counts[:] = 3, 2, 1
    graph.replay()
    assert count == 3 - pe
    assert pe != 2 or gathered.tolist() == [0, 3, 4, 5, 0, 0, 0, 0, 0]
    count = shmem.scatterv(part, source + 10, [1, 1, 1], 0, stream=stream)
    received = shmem.gatherv(gathered, part[:1], 2, stream=stream)
    stream.synchronize()
    assert count == 1
    assert pe != 2 or (received.tolist(), gathered[:3].tolist()) == ([1, 1, 1], [10, 11, 12])


@pytest.mark.pes(3)
def test_gatherv_with_invalid_arguments_raises():
    target, source = np.zeros(3), np.ones(1)
    with pytest.raises(ValueError, match="gatherv: root"):
        shmem.gatherv(target, source, 3)
    with pytest.raises(ValueError, match="scatterv: counts needs one entry"):
        shmem.scatterv(target, source, [1], shmem.my_pe())
    shmem.barrier_all()
    with pytest.raises(shmem.MismatchError, match=r"gatherv\(.*root=0\) but"):
        shmem.gatherv(target, source, min(shmem.my_pe(), 1))
    assert not target.any()
