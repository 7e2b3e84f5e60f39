"""`MPI.Win`, on allocated, shared and private memory."""

import array
import errno
import itertools
import time

import numpy as np
import pytest
from openshmem_paths import both_paths, count_hits, local_pes

import shmem
from shmem import MPI
from shmem.system import linux


def create_windows(count, comm=None):
    """Yield windows of `count + rank` int64 zeros, of each kind of memory, with their arrays."""
    comm = comm or MPI.COMM_WORLD
    nbytes = 8 * (count + comm.rank)
    for create in (
        lambda: MPI.Win.Allocate(nbytes, 8, comm=comm),
        lambda: MPI.Win.Allocate_shared(nbytes, 8, comm=comm),
        lambda: MPI.Win.Create(MPI.Alloc_mem(nbytes), 8, comm=comm),
        lambda: MPI.Win.Create(bytearray(nbytes), 8, comm=comm),
    )[: 4 if shmem.TEAM_SHARED.n_pes() == shmem.n_pes() else 1]:
        win = create()
        yield win, np.frombuffer(win, np.int64)
        win.Free()


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
@both_paths
def test_put_and_get_move_only_the_target_items():
    rank, left, right = local_pes()
    values, sent = np.arange(1, 7) + 10 * rank, np.arange(1, 7) + 10 * left
    vector = MPI.INT64_T.Create_vector(3, 1, 2).Commit()
    for win, memory in create_windows(8):
        for origin, target, targets, sources in [
            (values, None, np.s_[:6], np.s_[:]),
            ([values, 2, MPI.INT64_T], 6, np.s_[6:8], np.s_[:2]),
            ([values, MPI.BYTE], (1, 48, MPI.BYTE), np.s_[1:7], np.s_[:]),
            ([array.array("q", values), 3], [2, 1, vector], np.s_[2:7:2], np.s_[:3]),
            ([values, 1, vector], [1, 3, MPI.INT64_T], np.s_[1:4], np.s_[::2]),
        ] * 2:
            memory[:], expected = -1, np.full_like(memory, -1)
            win.Fence()
            win.Put(origin, right, target)
            win.Fence()
            expected[targets] = sent[sources]
            assert memory.tolist() == expected.tolist()
            fetched, expected = np.full(6, -2), np.full(6, -2)
            spec = [fetched, *origin[1:]] if isinstance(origin, list) else fetched
            win.Rget(spec, right, target).Wait()
            win.Fence()
            expected[sources] = values[sources]
            assert fetched.tolist() == expected.tolist()


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
def test_repeated_accesses_take_the_fast_path():
    _, left, right = local_pes()
    for win, memory in create_windows(2):
        operand, result = array.array("l", [3 + shmem.my_pe()]), np.zeros(1, "i8")
        for _ in range(3):
            win.Lock(right)
            with count_hits() as hits:
                win.Put([operand, MPI.INT64_T], right, 1)
                win.Accumulate(operand, right, (1, 1), MPI.PROD)
                win.Get_accumulate(operand, result, right, 1, MPI.BXOR)
                win.Compare_and_swap(operand, operand, result, right, 1)
            win.Unlock(right)
        win.Fence()
        assert (memory[1], result[0]) == ((3 + left) ** 2 ^ 3 + left, operand[0] ** 2 ^ operand[0])
        assert hits == {"rma": 4} or shmem.TEAM_SHARED.n_pes() == 1


@pytest.mark.multi_host(3)
@pytest.mark.pes(3)
def test_accumulates_and_locks_under_contention_lose_no_update():
    comm, rounds = MPI.COMM_WORLD, 100 if shmem.TEAM_SHARED.n_pes() == shmem.n_pes() else 5
    one, value, pair = np.ones(1, "i8"), np.zeros(1, "i8"), np.ones(2, "i8")
    strided = MPI.INT64_T.Create_vector(2, 1, 2).Commit()
    for win, memory in create_windows(3):
        tickets = []
        for _ in range(rounds):
            win.Lock_all()
            win.Fetch_and_op(one, value, 0, 1)
            win.Accumulate(pair, 0, (0, 1, strided))
            win.Unlock_all()
            tickets.append(int(value[0]))
            win.Lock(1)
            win.Get(value, 1)
            time.sleep(0)
            win.Put(value + 1, 1)
            win.Unlock(1)
        total, everyone = rounds * comm.size, np.concat(shmem.allgather_object(tickets))
        assert sorted(everyone) == list(range(total))
        assert memory[:3].tolist() == [[total] * 3, [total, 0, 0], [0] * 3][comm.rank]


@pytest.mark.multi_host(3)
@pytest.mark.pes(3)
def test_post_and_start_epochs_order_a_ring():
    rank, left, right = local_pes()
    origins, targets = (MPI.COMM_WORLD.group.Incl([peer]) for peer in (left, right))
    for win, memory in create_windows(1):
        for step in range(3):
            time.sleep(0.002 * (rank == step))
            memory[0] = -1
            win.Post(origins)
            win.Start(targets)
            win.Put(np.array([10 * step + rank]), right)
            win.Complete()
            while not (win.Test() if step else win.Wait()):
                pass
            assert memory[0] == 10 * step + left


@pytest.mark.multi_host(3)
@pytest.mark.pes(3)
def test_shared_window_on_split_communicator_is_contiguous():
    world = MPI.COMM_WORLD
    host = world.Split_type(MPI.COMM_TYPE_SHARED)
    comm = host.Split(world.rank // 2, -world.rank)
    size, rank = comm.size, comm.rank
    win = MPI.Win.Allocate_shared(rank + 1, comm=comm)
    comm.Free()
    host.Free()
    win.tomemory()[:] = rank + 1
    win.Fence()
    first, unit = win.Shared_query(MPI.PROC_NULL)
    whole = MPI.buffer.fromaddress(first.address, size * (size + 1) // 2)
    assert (list(whole.tobytes()), unit) == ([1, 2, 2][: len(whole)], 1)
    assert (win.group_size, win.group_rank, win.flavor) == (size, rank, MPI.WIN_FLAVOR_SHARED)
    win.Free()


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
def test_invalid_calls_raise_and_write_nothing():
    rank, _, right = local_pes()
    values, user_op = np.ones(2, "i8"), MPI.Op.Create(lambda *arguments: None)
    win = MPI.Win.Allocate(32, 8, comm=MPI.COMM_WORLD)
    alias = MPI.Win(win)
    for _ in range(2):
        alias.Put(np.zeros(2, "i8"), right)
        for error_class, call in [
            (MPI.ERR_RMA_RANGE, lambda: win.Put(values, right, 3)),
            (MPI.ERR_RMA_RANGE, lambda: win.Put(values, right, 1 << 61)),
            (MPI.ERR_DISP, lambda: win.Put(values, right, -1)),
            (MPI.ERR_RANK, lambda: win.Put(values, 2)),
            (MPI.ERR_TRUNCATE, lambda: win.Put(values, right, (0, 1))),
            (MPI.ERR_BUFFER, lambda: win.Put([values, 3], right)),
            (MPI.ERR_OP, lambda: win.Accumulate(values, right, op=user_op)),
            (MPI.ERR_OP, lambda: win.Accumulate(np.ones(2), right, op=MPI.BAND)),
            (MPI.ERR_TYPE, lambda: win.Accumulate(values, right, (0, 2, MPI.DOUBLE))),
            (MPI.ERR_RMA_SYNC, lambda: win.Unlock(rank)),
            (MPI.ERR_RMA_SYNC, win.Complete),
            (MPI.ERR_LOCKTYPE, lambda: win.Lock(rank, 7)),
            (MPI.ERR_NO_MEM, lambda: MPI.Win.Allocate(rank << 50, comm=MPI.COMM_WORLD)),
        ]:
            with pytest.raises(MPI.Exception) as raised:
                call()
            assert raised.value.error_class == error_class
        with pytest.raises(BufferError, match="not writable"):
            win.Get(b"12345678", right)
    win.Fence()
    assert win.tomemory().tobytes() == bytes(32)
    win.Free()
    for handle in (win, alias):
        with pytest.raises(MPI.Exception, match="was freed"):
            handle.Put(values, right)


@pytest.mark.pes(2)
def test_unfreed_private_memory_outlives_its_rank_until_peers_finalize():
    memory = np.full(1, 7 + shmem.my_pe())
    win = MPI.Win.Create(memory, comm=MPI.COMM_WORLD)
    if shmem.my_pe() == 1:
        time.sleep(0.05)
        win.Get(memory, 0)
        assert memory[0] == 7
    shmem.finalize()
    memory[0] = -1


@pytest.mark.pes(2)
def test_create_without_kernel_copies_raises_on_all_ranks():
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "refused")

    with pytest.MonkeyPatch.context() as patch:
        if shmem.my_pe() == 1:
            patch.setattr(linux, "copy_process_memory", refuse)
        with pytest.raises(NotImplementedError, match=r"Win\.Create on private memory"):
            MPI.Win.Create(bytearray(8), comm=MPI.COMM_WORLD)
        MPI.Win.Create(MPI.Alloc_mem(8), comm=MPI.COMM_WORLD).Free()


@pytest.mark.multi_host(2)
@pytest.mark.pes(2)
def test_fence_has_no_order_with_collectives_of_the_communicator():
    comm, total = MPI.COMM_WORLD, np.zeros(1)
    for win, _ in create_windows(1):
        if comm.rank == 0:
            win.Fence()
        request = comm.Iallreduce(np.array([comm.rank + 1.0]), total)
        if comm.rank != 0:
            win.Fence()
        request.Wait()
        assert total[0] == sum(range(1, comm.size + 1))


@pytest.mark.pes(2)
def test_put_of_more_runs_than_one_system_call_takes_writes_only_those():
    comm, memory = MPI.COMM_WORLD, np.full((2500, 2), -1.0)
    window, column = MPI.Win.Create(memory, 8, comm=comm), MPI.DOUBLE.Create_vector(2500, 1, 2)
    window.Fence()
    window.Put(np.arange(2500.0), 1 - comm.rank, (1, 1, column.Commit()))
    window.Fence()
    window.Free()
    assert (memory[:, 1] == np.arange(2500)).all() and (memory[:, 0] == -1).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("item_count", [1, 700])
def test_accesses_with_derived_datatypes_take_the_fast_path(item_count):
    rank, left, right = local_pes()
    element, count = MPI.INT64_T, 3 * item_count
    starts = 5 * np.arange(item_count)[:, None]
    forms = [
        ([count, element], np.arange(count)),
        ([item_count, element.Create_vector(3, 1, 2).Commit()], np.add(starts, [0, 2, 4]).ravel()),
        (
            [item_count, element.Create_indexed([1, 2], [4, 0]).Commit()],
            np.add(starts, [4, 0, 1]).ravel(),
        ),
    ]
    win = MPI.Win.Allocate(8 * (5 * item_count + 1), 8, comm=MPI.COMM_WORLD)
    memory, indices = np.frombuffer(win, np.int64), np.arange(5 * item_count)
    values, sent = indices + 10_000 * rank, indices + 10_000 * left
    for (local, sources), (remote, targets) in itertools.product(forms, repeat=2):
        for _ in range(2):
            memory[:], expected = -1, np.full_like(memory, -1)
            fetched, previous = np.full((2, len(values)), -2)
            win.Fence()
            with count_hits() as hits:
                win.Put([values, *local], right, [1, *remote])
                win.Get([fetched, *local], right, [1, *remote])
                win.Get_accumulate([values, *local], [previous, *local], right, [1, *remote])
            win.Fence()
            expected[1 + targets] = 2 * sent[sources]
            assert np.array_equal(memory, expected)
            expected = np.full_like(values, -2)
            expected[sources] = values[sources]
            assert np.array_equal(fetched, expected) and np.array_equal(previous, expected)
        assert hits == {"rma": 3}

    strided, contents = forms[1][0], memory.copy()
    for origin, displacement in [(values, 2), (values[:-1].copy(), 1)]:
        with pytest.raises(MPI.Exception, match="cover"):
            win.Put([origin, *strided], right, [displacement, *strided])
    strided[1].Free()
    with pytest.raises(MPI.Exception, match="freed"):
        win.Put([values, *strided], right, [1, *strided])
    win.Fence()
    assert np.array_equal(memory, contents)
    win.Free()


@pytest.mark.pes(1)
def test_strided_access_within_own_window_reads_before_it_writes():
    win = MPI.Win.Allocate(72, 8)
    memory, values = np.frombuffer(win, np.int64), np.arange(9)
    column = MPI.INT64_T.Create_vector(3, 1, 3).Create_resized(0, 8).Commit()
    win.Lock(0)
    for call in (win.Put, win.Get) * 2:
        for local, remote in itertools.permutations([(3, column), (9, MPI.INT64_T)]):
            memory[:] = values
            call([memory, *local], 0, [0, *remote])
            assert np.array_equal(memory, values.reshape(3, 3).T.ravel())
    win.Unlock(0)
    win.Free()
