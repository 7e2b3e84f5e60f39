"""shmem calls in Numba functions, which must give the same results as in Python."""

import shutil
import signal
import sys
import time

import numba
import numpy as np
import pytest
from openshmem_paths import both_paths, local_pes
from processes import PROGRAMS, check_command

import shmem


@numba.njit
def call_each_function(grid, flags, counter, lock, op):
    rank, n = shmem.my_pe(), shmem.n_pes()
    right = (rank + 1) % n
    local = np.arange(4.0) + 10 * rank
    shmem.put(grid[:, 0], local, right)
    shmem.iput(grid[1, 1:], local, right, tst=2, sst=3)
    shmem.p(grid[2, 1:2], 0.5, right)
    shmem.ptr(grid, right)[3, 1] = rank
    shmem.fence()
    shmem.put_signal(grid[0, 1:], local[1:], right, flags[:1], 7, shmem.SIGNAL_ADD, size=2)
    signal_value = shmem.signal_wait_until(flags[:1], shmem.CMP_GT, 0)
    received = grid.copy()
    shmem.set_lock(lock)
    shmem.atomic_set(counter, shmem.g(counter, 0) + 2, 0)
    shmem.clear_lock(lock)
    shmem.barrier_all()
    shmem.get(local, grid[:, 0], right)
    shmem.allreduce(local, local, op)
    shmem.reduce(local[:1], local[:1], shmem.OP_SUM)
    old = shmem.atomic_fetch_op(flags[1:2], 6, shmem.AMO_XOR, rank)
    swapped = shmem.atomic_compare_swap(flags[1:2], 6, 9, rank)
    any_indices = shmem.test_any(flags, "==", 5), shmem.wait_until_any(flags, "==", 9)
    some_indices = shmem.test_some(flags, "!=", 0)
    scalars = signal_value, shmem.atomic_fetch(counter, 0), old, swapped
    return received.ravel(), local, scalars, any_indices, some_indices


@pytest.mark.pes(2)
@pytest.mark.parametrize(
    "body", [call_each_function.py_func, call_each_function], ids=["python", "compiled"]
)
@both_paths
def test_calls_interpreted_or_compiled_give_same_results(body):
    left, n = local_pes()[1], shmem.n_pes()
    arrays = shmem.zeros((4, 4)), shmem.zeros(3, "u4"), shmem.zeros(1, int), shmem.new_lock()
    grid, reduced, *rest = body(*arrays, "max")
    x, top = 10 * left, 10 * (n - 1)
    assert grid.reshape(4, 4).tolist() == [
        [x, x + 1, x + 2, 0],
        [x + 1, x, 0, x + 3],
        [x + 2, 0.5, 0, 0],
        [x + 3, left, 0, 0],
    ]
    assert list(reduced) == [n * top, top + 1, top + 2, top + 3]
    assert rest == [(7, 2 * n, 0, 6), (None, 1), [0, 1]]


@numba.njit
def increment(array, pe):
    shmem.atomic_add(array[:1], 1, pe)


@numba.njit
def try_increment(array, pe):
    try:
        increment(array, pe)
    except Exception:
        return False
    return True


@numba.njit
def call_version_1_6_functions(blocks, signals, sums, team):
    rank = shmem.my_pe()
    right, local = (rank + 1) % shmem.n_pes(), np.arange(6) + 10 * rank
    shmem.session_start(shmem.CTX_SESSION_BATCH)
    shmem.ibput(blocks, local, right, 4, 3, 2)
    shmem.team_ptr(blocks, right, team)[2] = -1
    shmem.signal_set(signals[:1], 5, right)
    shmem.signal_add(signals[:1], rank, right)
    shmem.pe_quiet(right)
    shmem.session_stop()
    shmem.barrier_all()
    shmem.ibget(local, blocks, right, 3, 4, 3, 1)
    shmem.sum_inscan(sums[:1], local[1:2])
    shmem.sum_exscan(sums[1:], local[1:2])
    return local, shmem.query_initialized()


@pytest.mark.pes(2)
@both_paths
def test_compiled_calls_of_version_1_6_give_expected_results():
    (my_pe, left, _), sums = local_pes(), np.zeros(2, int)
    blocks, signals, x = shmem.zeros(6, int), shmem.new_signal(), 10 * left
    if shmem.TEAM_SHARED.n_pes() == 2:
        local, is_initialized = call_version_1_6_functions(blocks, signals, sums, shmem.TEAM_WORLD)
        assert (blocks.tolist(), signals[0]) == ([x, x + 1, -1, 0, x + 3, x + 4], 5 + left)
        assert (local[:3].tolist(), is_initialized) == ([10 * my_pe, 10 * my_pe + 1, -1], True)
        assert sums.tolist() == [[1, 0], [12, 1]][my_pe]


@pytest.mark.pes(1)
def test_compiled_call_invalid_operands_raise():
    stale = shmem.zeros(2, int)
    shmem.free(stale)
    array = shmem.zeros(2, int)
    for message, arguments in [
        ("freed", (stale, 0)),
        ("from 0 to 0", (array, 1)),
        ("not in the symmetric heap", (np.zeros(2, int), 0)),
        ("misaligned", (array.view("u1")[1:9].view(int), 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            increment(*arguments)
    with shmem.capture(), pytest.raises(shmem.CaptureError):
        increment(array, 0)
    assert not try_increment(array, 1) and not array.any()
    assert try_increment(array, 0) and array[0] == 1
    with pytest.raises(numba.TypingError, match="freezes global arrays"):
        numba.njit(lambda: shmem.atomic_inc(array, 0))()


def run_blocking(flag, operation):
    if operation == "wait":
        shmem.wait_until(flag, "==", 1)
    elif operation == "poll":
        while not shmem.test(flag, "==", 1):
            pass
    else:
        shmem.barrier_all()


BLOCKERS = {"gil": numba.njit(run_blocking), "nogil": numba.njit(run_blocking, nogil=True)}


def prepare_blocker(form):
    """Return the compiled blocking function, and a flag for it to wait for."""
    flag = shmem.ones(1, int)
    BLOCKERS[form](flag, "poll")
    flag[0] = 0
    shmem.barrier_all()
    return BLOCKERS[form], flag


@pytest.mark.pes(2)
@pytest.mark.parametrize("operation", ["wait", "poll", "barrier"])
@pytest.mark.parametrize("form", BLOCKERS)
class TestBlocking:
    def test_compiled_wait_failed_peer_raises_peer_error(self, form, operation):
        blocker, flag = prepare_blocker(form)
        if shmem.my_pe() == 1:
            with pytest.raises(ZeroDivisionError), shmem.Stream() as stream:
                shmem.host_call(lambda: time.sleep(0.1) or 1 / 0, stream=stream)
        else:
            with pytest.raises(shmem.PeerError, match="PE 1 failed with ZeroDivisionError"):
                blocker(flag, operation)

    def test_compiled_wait_interrupted_raises_keyboard_interrupt(self, form, operation):
        blocker, flag = prepare_blocker(form)
        if shmem.my_pe() == 1:
            return time.sleep(0.5)
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            blocker(flag, operation)
        signal.signal(signal.SIGALRM, previous)

    def test_compiled_wait_pending_local_stream_makes_progress(self, form, operation):
        blocker, flag = prepare_blocker(form)
        with shmem.Stream() as stream:
            shmem.host_call(time.sleep, 0.05, stream=stream)
            shmem.p(flag, 1, shmem.my_pe(), stream=stream)
            shmem.barrier_all(stream)  # ordered before the barrier of `blocker`
            blocker(flag, operation)
            assert flag[0] == 1


@pytest.mark.pes(2)
def test_compiled_wait_deadlocked_raises_deadlock_error():
    blocker, flag = prepare_blocker("gil")
    with pytest.raises(shmem.DeadlockError, match=r"(?s)PE 0 waits in wait_until.*barrier"):
        blocker(flag, "barrier" if shmem.my_pe() else "wait")


def run_pipeline(block, n_blocks, handle, target, source, total):
    for tile in range(source.size):
        source[tile] = tile + shmem.my_pe()
        handle.commit()
    for tile in range(source.size):
        handle.wait()
        total[0] += target[tile]
    handle.restart()


@pytest.mark.pes(2)
@pytest.mark.parametrize("form", ["njit", "kernel"])
def test_prepared_handle_in_compiled_code_completes_rounds(form):
    target, source, total = np.zeros(5), np.zeros(5), np.zeros(1)
    with shmem.CommQueue() as queue:
        arguments = queue.allreduce(target, source, 1, repeat=5), target, source, total
        if form == "njit":
            function = numba.njit(run_pipeline)
            function(0, 1, *arguments)
            function(0, 1, *arguments)
        else:
            with shmem.capture() as graph:
                shmem.kernel(run_pipeline)(*arguments, blocks=1)
            graph.replay(2)
    assert total[0] == 50


@shmem.kernel
def sum_twice(block, n_blocks, values):
    shmem.allreduce(values, values)
    shmem.barrier_all()
    shmem.allreduce(values, values)


@pytest.mark.pes(2)
def test_collective_kernel_on_stream_and_in_graph_keeps_issue_order():
    values = np.array([1.0 + shmem.my_pe()])
    with shmem.capture() as graph:
        sum_twice(values)
        shmem.allreduce(values, values)
    with shmem.Stream() as stream:
        shmem.host_call(time.sleep, 0.05, stream=stream)
        sum_twice(values, stream=stream)
        graph.replay(times=2, stream=stream)
        sum_twice(values)
    assert values[0] == 6 * 8 * 8 * 4
    halves = np.full(1, 1.5, np.float16)
    sum_twice(halves)
    assert halves[0] == 6


@numba.njit
def sum_into(target, source):
    shmem.sum_reduce(target, source)


@pytest.mark.pes(2)
def test_compiled_collective_repeated_on_strided_views_is_correct():
    source, target = np.arange(12.0).reshape(3, 4) * (1 + shmem.my_pe()), np.zeros((3, 4))
    for _ in range(2):
        sum_into(target[:, ::2], source[:, 1::2])
        assert target.tolist() == [[3, 0, 9, 0], [15, 0, 21, 0], [27, 0, 33, 0]]
    with pytest.raises(ValueError, match="Fortran"):
        sum_into(target, source.T)


def test_numba_cached_function_in_new_job_or_process_stays_valid(tmp_path):
    program = shutil.copy(PROGRAMS / "numba_cached_functions.py", tmp_path)  # for an empty cache
    for cache_state, hits in (("cold", 0), ("warm", 1)):
        output = check_command([sys.executable, program, cache_state]).stdout
        assert output == f"5 {hits}\n" * 2


def call_on_team(block, n_blocks, team, ctx, counter, values):
    shmem.atomic_inc(counter, 0, ctx)
    shmem.allreduce(values, values, team=team)


@pytest.mark.pes(3)
def test_compiled_call_with_team_and_context_uses_team_ranks():
    counter, values = shmem.zeros((), int), np.ones(1)
    if team := shmem.Team.from_pes([2, 1]):
        compiled = numba.njit(call_on_team)
        for _ in range(3):
            compiled(0, 1, team, team.create_ctx(), counter, values)
        assert (values[0], shmem.g(counter, 2)) == (8, 6)
    shmem.barrier_all()
    if shmem.my_pe() == 2:
        with pytest.raises(ValueError, match="outside it"):
            shmem.kernel(call_on_team)(team, shmem.CTX_DEFAULT, counter, values)


@numba.njit
def update_counters(counter, total, guarded, lock, rounds):
    shmem.barrier_all()
    for _ in range(rounds):
        shmem.atomic_inc(counter, 0)
        shmem.atomic_add(total, 0.5, 0)
    for _ in range(rounds // 20):
        shmem.set_lock(lock)
        shmem.ptr(guarded, 0)[0] += 1
        shmem.clear_lock(lock)
    shmem.barrier_all()


@pytest.mark.pes(2)
def test_compiled_atomics_and_locks_under_contention_lose_no_update():
    arrays = shmem.zeros(1, "u4"), shmem.zeros(1), shmem.zeros(1, int)
    update_counters(*arrays, shmem.new_lock(), 50_000)
    assert [shmem.g(array, 0) for array in arrays] == [100_000, 50_000, 5000]
