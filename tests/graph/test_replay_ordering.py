"""The issue order of replays, prepared rounds, allocations and fused kernels."""

import time

import numpy as np
import pytest

import shmem
from shmem import kernels

pytestmark = pytest.mark.multi_host(2)


@pytest.mark.pes(1)
@pytest.mark.parametrize("has_collective", [False, True])
def test_replay_and_pending_work_on_one_array_keep_issue_order(has_collective):
    source, target, stream = np.zeros(1), np.zeros(1), shmem.Stream()
    with shmem.capture() as graph:
        (shmem.allreduce if has_collective else shmem.copy)(target, source)
    for value in (1, 2, 3):  # the later replays are cached
        shmem.host_call(time.sleep, 0.02, stream=stream)
        kernels.fill(source, value, stream=stream)
        graph.replay()
        assert target == value
        source[:] = -value
        shmem.host_call(time.sleep, 0.02, stream=stream)
        graph.replay(stream=stream)
        assert kernels.add(target, 0.0) == -value


@pytest.mark.pes(2)
@pytest.mark.parametrize("count", [2, 40_000])
def test_copy_waits_for_the_committed_rounds_of_its_tile_only(count):
    source, total, result = np.ones((3, count)), np.zeros((3, count)), np.zeros(count)
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(total, source, count, repeat=3)
        time.sleep(0.05 * shmem.my_pe())
        handle.commit()
        if shmem.my_pe() == 0:
            handle.commit()
        kernels.fill(source[2], 5)
        shmem.copy(result, total[0])
        assert (result == 2).all()
        shmem.barrier_all()
        for _ in range(1 + shmem.my_pe()):
            handle.commit()
    assert total[:, 0].tolist() == [2, 2, 10]


@pytest.mark.pes(2)
@pytest.mark.parametrize("name", ["zeros", "free", "new_signal", "replay", "matmul_allreduce"])
def test_misspelled_keyword_on_one_pe_raises_mismatch(name):
    with shmem.capture() as graph:
        shmem.barrier_all()
    owner = {"replay": graph, "matmul_allreduce": kernels}.get(name, shmem)
    if shmem.my_pe() == 0:
        with pytest.raises(TypeError):
            getattr(owner, name)(unknown=1)
    with pytest.raises(shmem.MismatchError):
        shmem.barrier_all()
