"""Creating, using and destroying teams."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from collective_cases import make_values, use_small_tuning

import shmem
from shmem import TEAM_INVALID, TEAM_WORLD, Team
from shmem.job.communicator import Communicator
from shmem.job.lifecycle import get_current_job
from shmem.teams import communicators

pytestmark = pytest.mark.multi_host(3)


def get_members(team):
    pes = np.zeros(team.n_pes(), int)
    shmem.allgather(pes, np.array([shmem.my_pe()]), team=team)
    return pes.tolist()


@pytest.mark.pes(5)
def test_split_groups_by_color_and_orders_by_key():
    pe = shmem.my_pe()
    for colors, keys, groups in [
        ([7, 0, 7, 0, 7], [0] * 5, [[0, 2, 4], [1, 3]]),
        ([1, None, 1, 1, 2**40], [5, 0, -(2**62), 5, 0], [[2, 0, 3], [4]]),
        ([None] * 5, [0] * 5, []),
    ]:
        with TEAM_WORLD.split(colors[pe], keys[pe]) as team:
            expected = [group for group in groups if pe in group]
            assert ([get_members(team)] if team else []) == expected
    with pytest.raises(ValueError, match="color"):
        TEAM_WORLD.split(-1)
    with pytest.raises(TypeError, match="key"):
        TEAM_WORLD.split(0, 0.5)


@pytest.mark.pes(3)
def test_split_repeated_with_changing_arguments_reuses_only_identical_splits():
    pe, rng, stale, offsets = shmem.my_pe(), random.Random(0), [], set()
    for _ in range(80):
        colors = rng.choice([[0, 0, 0]] * 4 + [[0, 0, 1], [0, 1, 0], [None, 0, 0], [2, 2, None]])
        keys = rng.choice([[0, 0, 0], [0, 0, -1]])
        team = TEAM_WORLD.split(colors[pe], keys[pe])
        assert not any(stale)
        if team:
            members = [each for each in range(3) if colors[each] == colors[pe]]
            assert get_members(team) == sorted(members, key=keys.__getitem__)
            if pe == 0:
                shmem.count_rejection(team)  # which the next team must not inherit
            offsets.add(team._state.comm.comm_headers[team.my_pe()])
            team.destroy()
            stale = [team]
            with pytest.raises(ValueError, match="invalid"):
                shmem.allgather(np.zeros(3, int), np.zeros(1, int), team=team)
    assert len(offsets) < 20


@pytest.mark.pes(5)
def test_split_strided_selects_members():
    pe = shmem.my_pe()
    for arguments, members in [
        ((), [0, 1, 2, 3, 4]),
        ((1, 2), [1, 3]),
        ((0, 2, 2), [0, 2]),
        ((4, -2), [4, 2, 0]),
        ((3, 0, 1), [3]),
    ]:
        with TEAM_WORLD.split_strided(*arguments) as team:
            if pe in members:
                assert (team.my_pe(), get_members(team)) == (members.index(pe), members)
            else:
                assert not team and team == TEAM_INVALID


@pytest.mark.pes(5)
def test_split_2d_with_short_last_row_selects_members():
    my_pe = shmem.my_pe()
    for width in (1, 2, 5, 9):
        row, column = TEAM_WORLD.split_2d(width)
        assert get_members(row) == [pe for pe in range(5) if pe // width == my_pe // width]
        assert get_members(column) == [pe for pe in range(5) if pe % width == my_pe % width]


@pytest.mark.pes(5)
def test_from_pes_involves_only_members_and_keeps_their_order():
    my_pe, members = shmem.my_pe(), [3, 0, 4]
    if my_pe not in members:
        return
    team = Team.from_pes(members)
    assert [team.translate_pe(rank) for rank in range(3)] == members
    assert [TEAM_WORLD.translate_pe(pe, team) for pe in range(5)] == [1, -1, -1, 0, 2]
    value = np.array([my_pe])
    shmem.broadcast(value, value, 0, team=team)
    assert value == 3
    inner = team.split_strided(2, -2)
    team.destroy()
    if my_pe != 0:
        assert get_members(inner) == [4, 3]


@pytest.mark.pes(2)
def test_split_with_invalid_arguments_raises():
    for arguments in [(2,), (-1,), (0, 1, 3), (0, 0, 2), (0, -1, 2), (0, 1, 0)]:
        with pytest.raises(ValueError):
            TEAM_WORLD.split_strided(*arguments)
    for pes in ([], [0, 0], [0, 2]):
        with pytest.raises(ValueError):
            Team.from_pes(pes)
    with pytest.raises(ValueError, match="xrange"):
        TEAM_WORLD.split_2d(0)
    assert get_members(TEAM_WORLD) == [0, 1]


@pytest.mark.pes(2)
@pytest.mark.parametrize("how", ["split", "from_pes"])
def test_split_with_different_arguments_raises_mismatch(how):
    pe = shmem.my_pe()
    with pytest.raises(shmem.MismatchError):
        TEAM_WORLD.split_strided(pe) if how == "split" else Team.from_pes([pe, 1 - pe])


@pytest.mark.pes(2)
def test_cached_call_on_destroyed_team_raises():
    team, value, stream = TEAM_WORLD.split_strided(), np.ones(1), shmem.Stream()
    alias = Team(team)
    with shmem.capture() as graph:
        shmem.allreduce(value, value, team=team)
    shmem.allreduce(value, value, team=alias)
    shmem.allreduce(value, value, team=team, stream=stream)
    team.destroy()
    assert value == 4
    for call in (lambda: shmem.allreduce(value, value, team=alias), graph.replay, team.sync):
        with pytest.raises(ValueError, match="destroyed"):
            call()
    team.destroy()
    TEAM_WORLD.destroy()
    assert get_members(TEAM_WORLD) == [0, 1]


@pytest.mark.pes(5)
def test_collectives_on_overlapping_teams_interleave(monkeypatch):
    use_small_tuning(monkeypatch)
    my_pe, rng = shmem.my_pe(), random.Random(0)
    groups = [[0, 1, 2], [2, 3, 4], [4, 0], [3, 1, 0, 2], [0, 1, 2, 3, 4]]
    teams = [(Team.from_pes(members), members, shmem.Stream()) for members in groups]
    heap, results = shmem.empty((60, 5000), "int32"), []
    for step in range(60):
        team, members, stream = rng.choice(teams)
        count, in_heap, on_stream = rng.choice((1, 500, 5000)), rng.randrange(2), rng.randrange(2)
        if team:
            data = heap[step, :count] if in_heap else np.empty(count, "int32")
            data[:] = make_values("int32", count, my_pe, step)
            shmem.allreduce(data, data, team=team, stream=stream if on_stream else None)
            results.append((data, sum(make_values("int32", count, pe, step) for pe in members)))
    for _, _, stream in teams:
        stream.synchronize()
    assert all(np.array_equal(actual, expected) for actual, expected in results)


@pytest.mark.pes(2)
def test_collectives_with_one_team_per_thread_are_correct():
    def run_reductions(team, offset):
        total = np.zeros(1, int)
        for step in range(200):
            shmem.allreduce(total, np.array([step + offset]), team=team)
            assert total == 2 * (step + offset)

    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                run_reductions, [TEAM_WORLD.split_strided() for _ in range(3)], [0, 1000, 2000]
            )
        )


@pytest.mark.pes(3)
def test_from_pes_in_threads_with_overlapping_teams_succeeds():
    pe, rng = shmem.my_pe(), random.Random(shmem.my_pe())
    parents = [TEAM_WORLD.split_strided() for _ in range(2)]
    creators = [
        *(
            (partial(Team.from_pes, members), members)
            for members in ([0, 1], [1, 0], [0, 1, 2], [2, 1], [2, 0, 1])
        ),
        (partial(parents[0].split_strided, 0, 1, 2), [0, 1]),
        (partial(parents[1].split_strided, 1), [1, 2]),
    ]

    def make(creator, members):
        for _ in range(10):
            with creator() as team:
                assert get_members(team) == members if pe in members else not team

    rng.shuffle(creators)
    with ThreadPoolExecutor(len(creators)) as pool:
        list(pool.map(make, *zip(*creators, strict=True)))


@pytest.mark.pes(2)
def test_from_pes_in_one_thread_pairs_with_many_threads():
    teams = [[0, 1], [1, 0]]
    if shmem.my_pe() == 0:
        with ThreadPoolExecutor(2) as pool:
            created = list(pool.map(Team.from_pes, teams))
    else:
        created = [Team.from_pes(members) for members in teams[::-1]][::-1]
    assert [get_members(team) for team in created] == teams


@pytest.mark.pes(2)
def test_from_pes_concurrent_with_same_members_raises():
    with pytest.raises(shmem.ShmemError, match="two threads of PE 0"):
        if shmem.my_pe() == 0:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(Team.from_pes, [[0, 1]] * 2))
        else:
            shmem.barrier_all()


@pytest.mark.pes(2)
@pytest.mark.single_host("too slow over TCP")
def test_team_create_and_destroy_leak_nothing():
    def count_live_comms():
        gc.collect()
        return sum(type(item) is Communicator for item in gc.get_objects())

    job, comm_offsets = get_current_job(), set()
    before = count_live_comms()
    for _ in range(100):
        with Team.from_pes([1, 0]) as team:
            assert get_members(team) == [1, 0]
            comm_offsets.update(comm.comm_headers[comm.rank] for comm in job.comms.values())
    assert len(comm_offsets) <= 4
    assert count_live_comms() <= before + 1


@pytest.mark.pes(3)
@pytest.mark.single_host("teams are compact only on one host")
def test_teams_beyond_the_first_of_any_member_are_compact():
    teams = [TEAM_WORLD.split(0), *(Team.from_pes([1]) for _ in range(64))]
    teams += [TEAM_WORLD.split(0) for _ in range(2)]
    assert [team._state.comm.shape.tuning.tile for team in teams[-2:]] == [16 << 10] * 2
    sources = [make_values("int32", 90_000, pe) for pe in range(3)]
    for team in (teams[0], *teams[-2:]):
        target = np.zeros(90_000, "int32")
        shmem.allreduce(target, sources[shmem.my_pe()], team=team)
        assert np.array_equal(target, sum(sources))
        shmem.broadcast(target, sources[1], 1, team=team)
        assert np.array_equal(target, sources[1])
        assert shmem.allgather_object(bytes(20_000), team) == [bytes(20_000)] * 3


@pytest.mark.pes(2)
def test_split_beyond_limit_raises_on_every_member_and_job_continues(monkeypatch):
    use_small_tuning(monkeypatch)
    monkeypatch.setattr(communicators, "MAX_COMMS", 20)
    own = [Team.from_pes([0]) for _ in range(19)]
    with pytest.raises(shmem.HeapError, match="team"):
        Team.from_pes([0, 1])
    own.pop().destroy()
    assert get_members(Team.from_pes([0, 1])) == [0, 1]


@pytest.mark.pes(2)
@pytest.mark.parametrize("invalid_call", ["keyword", "team's keyword", "no team", "queue"])
def test_call_failing_before_team_lookup_counts_as_argument_error(invalid_call):
    team, queue, data = shmem.TEAM_WORLD.split_strided(), shmem.CommQueue(), np.ones(1)
    wrong, right = {
        "keyword": (lambda: shmem.sum_reduce(data, data, sise=1), shmem.barrier_all),
        "team's keyword": (lambda: shmem.allgather_object(1, taem=team), team.sync),
        "no team": (lambda: shmem.fcollect(data, data, team=0), shmem.barrier_all),
        "queue": (
            lambda: queue.allreduce(data, data),
            lambda: queue.allreduce(data, data, 1, commit=True).wait(),
        ),
    }[invalid_call]
    with pytest.raises(TypeError):
        wrong()
    right()
    if shmem.my_pe():
        with pytest.raises(TypeError):
            wrong()
    with pytest.raises(shmem.MismatchError, match="refused"):
        right()


@pytest.mark.pes(3)
def test_teams_sharing_programs_use_own_members(monkeypatch):
    use_small_tuning(monkeypatch)
    my_pe = shmem.my_pe()
    teams = {pes: shmem.Team.from_pes(pes) for pes in [(0, 1), (0, 2), (2, 1), (1, 0), (0, 1, 2)]}
    for count in (1, 30_000):
        for pes, team in teams.items():
            if team:
                total = np.arange(count) + 10**my_pe
                shmem.allreduce(total, total, team=team)
                expected = len(pes) * np.arange(count) + sum(10**pe for pe in pes)
                assert np.array_equal(total, expected)
