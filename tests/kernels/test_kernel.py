"""User-defined kernels: arguments, errors, threads and the disk cache."""

import math
import os
import sys
import threading

import cloudpickle
import numpy as np
import pytest
from openshmem_paths import count_hits
from processes import PROGRAMS, check_command

import shmem
from shmem.job.lifecycle import get_current_job

one_pe = pytest.mark.pes(1)


@shmem.kernel(writes="y")
def axpy(block, n_blocks, factor, x, y):
    start, stop = shmem.block_range(len(x), block, n_blocks)
    for index in range(start, stop):
        y[index] += factor * x[index]


@shmem.kernel(writes="visits")
def count_visits(block, n_blocks, visits, first_failing_block):
    visits[block] += 1
    if block >= first_failing_block:
        raise KeyError(block)


@one_pe
def test_kernel_eager_on_stream_and_in_graph_accumulates():
    x, y = np.arange(101.0), np.zeros(101)
    for factor in (1.0, 2.0, 3.0, 4.0):
        axpy(factor, x, y, blocks=7)
    with shmem.Stream() as stream:
        axpy(y=y, x=x, factor=5.0, stream=stream)
    with shmem.capture() as graph:
        temporary = graph.temporary(101)
        shmem.copy(temporary, x)
        axpy(2.0, x, temporary, blocks=200)
        axpy(1.0, temporary, y)
    graph.replay(times=2)
    np.testing.assert_array_equal(y, 21 * x)


@one_pe
def test_kernel_buffer_arguments_take_the_fast_path():
    x, y = memoryview(np.arange(3.0)), memoryview(np.zeros(3))
    for _ in range(3):
        with count_hits() as hits:
            axpy(1.0, x, y)
    assert hits == {"launch": 1}
    with shmem.Stream() as stream:
        axpy(1.0, x, y=y, stream=stream)
    assert y.tolist() == [0, 4, 8]
    with pytest.raises(ValueError, match="y is read-only"):
        axpy(1.0, x, y.toreadonly())


@one_pe
def test_kernel_each_argument_type_is_passed_unchanged():
    @shmem.kernel(writes=["out"])
    def report(block, n_blocks, out, cube, sizes, pair, flag, none_value, z, half, last=9):
        out[0], out[1], out[2] = cube[1, 2, 3], sizes[0] - sizes[1], pair[0][1] * pair[1]
        out[3], out[4], out[5], out[6], out[7] = flag, none_value is None, z.imag, half, last

    cube = np.arange(240, dtype=np.int16).reshape(4, 6, 10)[::-1, :, ::2].transpose(1, 0, 2)
    for n in range(4):
        out = np.zeros(8)
        pair = np.array([0, 3], np.uint8), np.float32(n / 2)
        rest = n % 2 == 0, None, 1j * n, np.float16(n / 4), *[n][: n > 0]
        report(out, cube, (n, -(1 << 40)), pair, *rest, blocks=1)
        expected = [cube[1, 2, 3], n + (1 << 40), 1.5 * n, n % 2 == 0, 1, n, n / 4, n or 9]
        assert out.tolist() == expected
    with pytest.raises(ValueError, match="does not fit int64"):
        report(out, cube, (1 << 63, 0), pair, *rest, blocks=1)


@one_pe
@pytest.mark.parametrize("in_hardware", [True, False])
def test_half_conversions_hardware_or_software_match_numpy(in_hardware, monkeypatch):
    from ml_dtypes import bfloat16

    from shmem.compute.compiler import conversions

    if not in_hardware:
        monkeypatch.setattr(conversions, "has_float16_conversion", lambda: False)

    @shmem.kernel
    def convert(block, n_blocks, halves, wide, singles, narrow):
        for i in range(len(halves) + 0 * in_hardware):  # so that each case has its own code
            wide[0, i] = shmem.float16_to_float32(halves[i])
            wide[1, i] = shmem.bfloat16_to_float32(halves[i])
        for i in range(len(singles)):
            narrow[0, i] = shmem.float32_to_float16(singles[i])
            narrow[1, i] = shmem.float32_to_bfloat16(singles[i])

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ties = np.arange(0, 1 << 32, 1 << 12).astype(np.uint32)
    singles = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    wide, narrow = np.zeros((2, len(halves)), np.float32), np.zeros((2, len(singles)), np.uint16)
    convert(halves, wide, singles, narrow, blocks=1)
    with np.errstate(all="ignore"):
        for row, dtype in enumerate([np.float16, bfloat16]):
            np.testing.assert_array_equal(wide[row], halves.view(dtype).astype(np.float32))
            rounded = singles.astype(dtype).astype(np.float32)
            np.testing.assert_array_equal(narrow[row].view(dtype).astype(np.float32), rounded)
    assert shmem.float16_to_float32(shmem.float32_to_float16(2049.0)) == 2048
    assert shmem.bfloat16_to_float32(shmem.float32_to_bfloat16(257.0)) == 256


@one_pe
def test_kernel_raising_block_propagates_exception():
    visits = np.zeros(1 << 18, np.int64)  # large, so that threads share it
    for array in (visits, visits[:8]):
        for first_failing_block in (8, 8, 8, 7):
            array[:] = 0
            if first_failing_block == 8:
                count_visits(array, first_failing_block, blocks=8)
            else:
                with pytest.raises(KeyError, match="7"):
                    count_visits(array, first_failing_block, blocks=8)
            assert array[:8].tolist() == [1] * 8
    with pytest.raises(KeyError):
        count_visits(visits, 0, blocks=64)
    with pytest.raises(IndexError):
        count_visits(visits[:2], 9, blocks=3)
    with shmem.capture() as graph:
        count_visits(visits, 1, blocks=2)
    with pytest.raises(KeyError, match="1"):
        graph.replay()
    stream = shmem.Stream()
    with pytest.raises(KeyError, match="0"), stream:
        count_visits(visits, 0, blocks=1, stream=stream)


@one_pe
def test_elementwise_kernel_user_function_matches_numpy():
    def softplus(x):
        return math.log1p(math.exp(x))

    @shmem.kernel(elementwise=True)
    def select_softplus(mask, x):
        if x > 100:
            raise OverflowError("too large")
        return softplus(x) if mask else x

    x = np.linspace(-3, 3, 77, dtype=np.float32)
    for _ in range(3):
        result = select_softplus(x > 1, x)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, np.where(x > 1, np.logaddexp(0, x), x), rtol=1e-6)
    with pytest.raises(OverflowError, match="too large"):
        select_softplus(x > 1, x * 100)
    is_odd = cloudpickle.loads(
        cloudpickle.dumps(shmem.kernel(elementwise=True)(lambda n: n % 2 > 0))
    )
    assert is_odd(np.arange(3)).tolist() == [False, True, False]
    assert is_odd(np.arange(3)).dtype == bool


@one_pe
def test_kernel_invalid_definition_or_arguments_raise():
    x, table = np.zeros(4), np.zeros(4)

    def write_a_and_b(block, n_blocks, a, b, c):
        a[0] = c[0]
        b[0] = 1

    def open_file(block, n_blocks, a):
        open("file")  # noqa: SIM115

    def read_closure_array(block, n_blocks, a):
        a[0] = table[0]

    ufunc = shmem.kernel(elementwise=True, promote=True)
    for message, call in {
        "write_a_and_b needs to write to 'b'": lambda: shmem.kernel(write_a_and_b, writes="a")(
            x, x, x
        ),
        r"(?s)open_file cannot be compiled.*open\(": lambda: shmem.kernel(open_file)(x),
        "array 'table' from outside": lambda: shmem.kernel(read_closure_array)(x),
        "would be lost": lambda: shmem.kernel(lambda block, n_blocks: block)(),
        "x must be a NumPy array.* not list": lambda: axpy(1.0, [1], x),
        "missing": lambda: axpy(1.0, x),
        r"\(block, n_blocks\) first": lambda: shmem.kernel(lambda x: x),
        "must return one number": lambda: ufunc(lambda x: (x, x))(x),
        "int64 cannot hold": lambda: ufunc(lambda x: x / 2)(np.arange(3)),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="writes names 'd'"):
        shmem.kernel(write_a_and_b, writes="d")
    with pytest.raises(ValueError, match="y is read-only"):
        axpy(1.0, x, np.broadcast_to(x, 4))
    assert not x.any()


def add_in_place(block, n_blocks, x):
    x += 1


def write_through_flat(block, n_blocks, x):
    x.flat[0] = 1


def fill_diagonal_view(block, n_blocks, x):
    np.fill_diagonal(x.reshape(2, 2), 0)


@one_pe
@pytest.mark.parametrize("function", [add_in_place, write_through_flat, fill_diagonal_view])
def test_kernel_undeclared_write_accepted_by_numba_raises_type_error(function):
    x = np.array([4.0, 3, 2, 5])
    with pytest.raises(TypeError, match="needs to write to 'x'"):
        shmem.kernel(function, writes=())(x)
    assert x.tolist() == [4, 3, 2, 5]


@one_pe
def test_graph_kernel_undetectable_write_is_preserved():
    @shmem.kernel(writes=())
    def write_through_view(block, n_blocks, x):
        np.ascontiguousarray(x)[0] = 7

    x, out = np.zeros(2), np.zeros(2)
    with shmem.capture() as graph:
        temporary = graph.temporary(2)
        shmem.copy(temporary, x)
        write_through_view(temporary, blocks=1)
        shmem.copy(out, temporary)
    graph.replay()
    assert (x.tolist(), out.tolist()) == ([0, 0], [7, 0])


@one_pe
def test_host_kernel_undeclared_write_raises_value_error():
    @shmem.kernel(host=True, writes="out")
    def swap(x, out):
        x[:], out[:] = out.copy(), x.copy()

    with pytest.raises(ValueError, match="read-only"):
        swap(np.ones(2), np.zeros(2))


@one_pe
def test_kernel_closure_variable_rebound_takes_effect():
    def helper():
        return amount

    @shmem.kernel
    def put(block, n_blocks, out):
        out[0] = helper()

    out = np.zeros(1)
    for amount in (1, 1, 1, 1, 2, 2, 2, 1):
        put(out)
        assert out[0] == amount


@one_pe
def test_thread_pool_idle_allows_deadlock_detection_and_ends_with_job():
    def get_pool_threads():
        return [thread for thread in threading.enumerate() if thread.name == "shmem-blocks"]

    visits = np.zeros(1 << 18, np.int64)
    for _ in range(200):
        count_visits(visits, 64, blocks=64)
    assert visits[:65].tolist() == [200] * 64 + [0]
    assert len(get_pool_threads()) == get_current_job().own_cores - 1
    if (child := os.fork()) == 0:
        try:
            count_visits(visits, 64, blocks=64)
        except shmem.ShmemError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(shmem.DeadlockError):
        shmem.wait_until(shmem.zeros(1, np.int64), shmem.CMP.EQ, 1)
    shmem.finalize()
    assert not get_pool_threads()
    shmem.init()
    count_visits(visits, 64, blocks=64)
    assert visits[63] == 201


@pytest.mark.pes(2)
def test_communicating_kernel_eager_or_replayed_exchanges_data():
    @shmem.kernel(writes="target")
    def send_to_peer(block, n_blocks, target, source):
        shmem.put(target, source, 1 - shmem.my_pe())
        shmem.barrier_all()

    target, source = shmem.zeros(5, np.int64), np.arange(5) + 10 * shmem.my_pe()
    with shmem.capture() as graph:
        send_to_peer(target, source)
    for run in [lambda: send_to_peer(target, source)] * 3 + [graph.replay] * 2:
        source[:] += 100
        run()
        assert (target - source == 10 - 20 * shmem.my_pe()).all()
        shmem.barrier_all()

    # After an argument error on one PE, the peer's barrier must not match that PE's next one.
    if shmem.my_pe() == 0:
        with pytest.raises(TypeError):
            send_to_peer(target, "text")
    with pytest.raises(shmem.MismatchError, match="refused"):
        send_to_peer(target, source)


@one_pe
def test_call_flags_call_inside_compiled_overload_is_detected():
    import numba.extending

    def get_rank():
        raise NotImplementedError

    numba.extending.overload(get_rank)(lambda: lambda: shmem.my_pe())
    assert numba.njit(lambda: get_rank())() == 0  # the kernel below reuses the overload's code
    with pytest.raises(TypeError, match="calls shmem"):
        shmem.kernel(elementwise=True)(lambda x: x + get_rank())(np.ones(1))


def test_disk_cache_warm_skips_compiler_and_detects_changed_constant():
    def run_program(amount):
        command = [sys.executable, PROGRAMS / "cached_kernels.py", amount]
        return check_command(command).stdout.splitlines()

    assert run_program(10)[1].startswith("(14, 'raised')")
    assert run_program(10) == ["[0 2 4] False", "(14, 'raised') False"]
    assert run_program(20)[1].startswith("(24, 'raised')")
