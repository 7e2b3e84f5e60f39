"""Collective calls that fail on some members only, and the creation of teams."""

import threading
import time

import numpy as np
import pytest

import shmem
from shmem.teams import communicators

pytestmark = pytest.mark.multi_host(2)

NAMES = (
    "allgather allgather_object allreduce alltoall alltoalls alltoallv barrier barrier_all "
    "broadcast broadcast_object collect fcollect gather reduce reduce_scatter reduce_to scan "
    "scatter sum_reduce sync sync_all CommQueue"
)


@pytest.mark.pes(2)
@pytest.mark.parametrize("name", NAMES.split())
def test_misspelled_keyword_on_one_pe_raises_mismatch(name):
    if shmem.my_pe() == 0:
        with pytest.raises(TypeError):
            getattr(shmem, name)(teem=None)
    with pytest.raises(shmem.MismatchError):
        shmem.barrier_all()


@pytest.mark.pes(2)
@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [((), {}), (("sum",), {"op": "max"}), (("sum", None, None, None), {}), ((), {"opp": "sum"})],
)
def test_binding_error_counts_on_the_given_team_only(arguments, keywords):
    team, data = shmem.TEAM_WORLD.split_strided(), np.ones(1)
    for _ in range(3):
        shmem.allreduce(data, data, team=team)
    if shmem.my_pe() == 0:
        arrays = (data, data) if arguments or keywords else (data,)
        with pytest.raises(TypeError):
            shmem.allreduce(*arrays, *arguments, **keywords, team=team)
    shmem.barrier_all()
    with pytest.raises(shmem.MismatchError):
        shmem.allreduce(data, data, team=team)


@pytest.mark.pes(3)
def test_errors_at_different_depths_on_all_pes_count_once():
    data = np.ones(3)
    for _ in range(2):
        shmem.alltoallv(np.zeros(3), data, [1, 1, 1])
    with pytest.raises((TypeError, ValueError)):
        if shmem.my_pe() == 0:
            shmem.sync(strem=None)
        elif shmem.my_pe() == 1:
            shmem.sync(stream="nested call")
        else:
            shmem.alltoallv(np.zeros(3), data, [9, 9, 9])
    shmem.allreduce(data, data)
    assert data.tolist() == [3, 3, 3]


class FailsToUnpickle:
    def __reduce__(self):
        return divmod, (1, 0)


@pytest.mark.pes(2)
def test_unpickling_error_on_one_pe_is_no_argument_error():
    if shmem.my_pe() == 0:
        shmem.broadcast_object(FailsToUnpickle(), 0)
    else:
        with pytest.raises(ZeroDivisionError):
            shmem.broadcast_object(None, 0)
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1]


@pytest.mark.pes(3)
def test_split_with_heap_error_on_members_only_continues(monkeypatch):
    monkeypatch.setattr(communicators, "MAX_COMMS", 1)
    if shmem.my_pe() < 2:
        with pytest.raises(shmem.HeapError):
            shmem.TEAM_WORLD.split_strided(size=2)
    else:
        assert not shmem.TEAM_WORLD.split_strided(size=2)
    assert shmem.allgather_object(shmem.my_pe()) == [0, 1, 2]


@pytest.mark.pes(1)
def test_cached_call_on_destroyed_world_alias_raises():
    alias = shmem.Team(shmem.TEAM_WORLD)
    for _ in range(2):
        shmem.barrier(alias)
    alias.destroy()
    with pytest.raises(ValueError, match="invalid"):
        shmem.barrier(alias)


@pytest.mark.pes(2)
def test_from_pes_with_main_threads_in_different_teams_succeeds():
    pe, teams = shmem.my_pe(), {}

    def create_team(root, delay=0):
        time.sleep(delay)
        teams[root] = shmem.Team.from_pes([root, 1 - root])

    thread = threading.Thread(target=create_team, args=(1 - pe, 0.1))
    thread.start()
    create_team(pe)
    thread.join()
    assert [shmem.broadcast_object(pe, 0, teams[root]) for root in (0, 1)] == [0, 1]


@pytest.mark.pes(2)
@pytest.mark.parametrize("stage", ["from_pes", "barrier"])
def test_from_pes_timeout_with_absent_member_raises(stage):
    shmem.barrier_all()
    team = shmem.Team.from_pes([0, 1], timeout=2) if stage == "barrier" else None
    if shmem.my_pe() == 0:
        with pytest.raises(shmem.WaitTimeoutError):
            shmem.barrier(team) if team else shmem.Team.from_pes([0, 1], timeout=0.1)
        return
    with pytest.raises(shmem.PeerError):
        while True:
            time.sleep(0.01)
            shmem.fence()
