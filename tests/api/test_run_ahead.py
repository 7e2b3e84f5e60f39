"""Tiny rooted calls that return before all members have made them, and the tree synchronization."""

import time

import numpy as np
import pytest
from collective_cases import override_tuning

import shmem
from shmem.abi.layout import MAX_LAG
from shmem.job.lifecycle import get_current_job

pytestmark = pytest.mark.pes(3)


@pytest.fixture(params=[False, True], ids=["flat", "tree"])
def tuning(request):
    tree = {"tree_members": 2, "group_members": 2} if request.param else {}
    return {"run_ahead_calls": MAX_LAG, **tree}


def test_broadcast_root_runs_a_bounded_number_of_calls_ahead(tuning, monkeypatch):
    override_tuning(monkeypatch, **tuning)
    pe, value, token = shmem.my_pe(), np.zeros(1, int), np.zeros(1)
    state = get_current_job().world.state
    shmem.broadcast(value, value, 0)
    assert state.verified == state.sequence  # a first call waits for all members
    if pe == 2:  # this would deadlock if the others waited for it
        shmem.recv(token, 1)
    for index in range(100):
        if (pe, index) == (1, MAX_LAG):
            shmem.send(token, 2)
        value[0] = index if pe == 0 else -1
        shmem.broadcast(value, value, 0)
        assert value[0] == index
        assert state.sequence - state.verified == min(index + 1, MAX_LAG)


def test_rooted_calls_mixed_with_large_ones_match_numpy(tuning, monkeypatch):
    override_tuning(monkeypatch, **tuning)
    pe, small, large = shmem.my_pe(), np.empty(3, int), np.empty((3, 1000), int)
    for index in range(300):
        root, source = index // 7 % 3, np.arange(3) + 10 * pe + index
        shmem.reduce_to(small, source, root)
        assert pe != root or (small == 3 * (np.arange(3) + 10 + index)).all()
        shmem.scatter(small[:1], source, root)
        assert small[0] == pe + 10 * root + index
        if index % 5 == 0:
            shmem.allgather(large, np.full(1000, pe + index))
            assert (np.arange(3) + index == large.T).all()


def test_rooted_call_with_a_symmetric_array_still_orders_puts(tuning, monkeypatch):
    override_tuning(monkeypatch, **tuning)
    inbox, value = shmem.zeros(1, int), np.zeros(1)
    shmem.broadcast(value, value, 0)
    if shmem.my_pe() == 2:
        time.sleep(0.02)
        shmem.put(inbox, np.array([7]), 1)
    shmem.broadcast(value, value, 0)
    assert shmem.my_pe() != 1 or inbox[0] == 7


@pytest.mark.parametrize("ending", ["barrier", "more calls", "destroy", "finalize"])
def test_mismatch_that_no_pe_waited_for_is_reported(ending, tuning, monkeypatch):
    override_tuning(monkeypatch, **tuning)
    team, value = shmem.Team.from_pes(range(3)), np.zeros(1)
    for root in range(3):
        shmem.broadcast(value, value, root, team=team)
    finish = {"barrier": team.sync, "destroy": team.destroy, "finalize": shmem.finalize}.get(ending)
    with pytest.raises(shmem.MismatchError, match=r"root=\d\) but PE \d called broadcast"):
        for _ in range(1 if finish else MAX_LAG + 1):
            shmem.broadcast(value, value, shmem.my_pe(), team=team)
        finish()
        shmem.barrier_all()  # `destroy` does nothing if another PE has already failed the job
