"""Compiled code accesses the addressed elements, all of them, and nothing else."""

import itertools
import re
import types
from functools import partial

import numpy as np
import pytest

import shmem
from shmem.compute.argument_types import ArrayType
from shmem.compute.dependencies import KernelDependencies
from shmem.native.numba_settings import isolate_compiler
lazy from shmem.compute.compiler.block_wrapper import build_block_function

one_pe = pytest.mark.pes(1)
RECORD = np.dtype([("x", "f8"), ("id", "i8"), ("y", "f4", 2)])
helpers = types.ModuleType("helpers")


def store_one(array, index):
    array[index] = 1


helpers.store_one = store_one


def store_through_flat(block, n_blocks, array, index):
    array.flat[index] = 1


def load_through_flat(block, n_blocks, array, index):
    array[-1] = array[::-1].flat[index] + 1


def store_through_module(block, n_blocks, array, index):
    helpers.store_one(array, index)


def load_from_list(block, n_blocks, array, index):
    array[-1] = [1, 1, 1, 1][index]


def store_through_index_array(block, n_blocks, array, index):
    array[np.full(1, index)] = 1


def load_through_index_array(block, n_blocks, array, index):
    array[-1] = array[np.full(1, index)][0] + 1


def load_along_axis(block, n_blocks, array, index):
    array[-1] = np.take_along_axis(array, np.full(1, index), 0)[0] + 1


@one_pe
@pytest.mark.parametrize(
    "function",
    [
        store_through_flat,
        load_through_flat,
        store_through_module,
        load_from_list,
        store_through_index_array,
        load_through_index_array,
        load_along_axis,
    ],
)
def test_kernel_index_out_of_range_raises_index_error(function):
    kernel, buffer = shmem.kernel(function), np.zeros(12)
    for index in (4, -5):
        with pytest.raises(IndexError):
            kernel(buffer[4:8], index, blocks=1)
    kernel(buffer[4:8], -1, blocks=1)
    assert buffer.tolist() == [0] * 7 + [1] + [0] * 4


def add_shifted(block, n_blocks, target, source, start, stop, step, shift):
    for row in range(len(target)):
        for column in range(start, stop, step):
            target[row, column] += source[row * shift + column - 1] * source[0]


@one_pe
def test_kernel_range_loop_matches_python_at_each_bound():
    kernel, source = shmem.kernel(add_shifted), np.arange(1.0, 41.0)
    bounds = (-41, -3, 0, 1, 30, 32, 33)
    for arguments in itertools.product(bounds, bounds, (1, 2, -1), (0, 9, 10, -5, 1 << 62)):
        buffers, errors = np.zeros((2, 4, 32)), []
        calls = partial(kernel, blocks=1), partial(add_shifted, 0, 1)
        for call, buffer in zip(calls, buffers, strict=True):
            try:
                call(buffer[1:3], source, *arguments)
            except IndexError:
                errors.append(call)
        assert len(errors) != 1 and np.array_equal(*buffers), arguments


@one_pe
def test_kernel_block_range_loop_is_vectorized():
    def add(block, n_blocks, x, y):
        start, stop = shmem.block_range(len(x), block, n_blocks)
        for index in range(start, stop):
            y[index] += x[index]

    array_type = ArrayType(np.dtype("f4"), 1, "C", True, True)
    with isolate_compiler():
        wrapper = build_block_function(
            KernelDependencies(add), {"x": array_type, "y": array_type}, boundscheck=True
        )
    assert re.search(r"fadd <\d+ x float>", wrapper._text)


def assign_records(block, n_blocks, target, source):
    for index in range(len(target)):
        target[index] = source[index]


def assign_slice(block, n_blocks, target, source):
    target[:] = source


def assign_through_flat(block, n_blocks, target, source):
    for index in range(len(target)):
        target.flat[index] = source[index]


@one_pe
@pytest.mark.parametrize("function", [assign_records, assign_slice, assign_through_flat])
def test_kernel_record_store_leaves_gaps_unchanged(function):
    target, source = np.zeros(3, RECORD), np.zeros(3, RECORD)
    target["id"], source["x"], source["y"] = 7, [1, 2, 3], [4, 5]
    expected = target.copy()
    expected[["x", "y"]] = source[["x", "y"]]
    shmem.kernel(function)(target[["x", "y"]], source[["x", "y"]], blocks=1)
    np.testing.assert_array_equal(target, expected)


@one_pe
@pytest.mark.filterwarnings("ignore:Setting the dtype")
def test_graph_kernel_operand_dtype_reassigned_keeps_captured_dtype():
    @shmem.kernel
    def reduce_halves(block, n_blocks, target, source):
        shmem.allreduce(target, source, "avg")  # takes its dtype from the array object

    target, source = np.zeros(4, np.float16), np.full(4, 1.5, np.float16)
    with shmem.capture() as graph:
        reduce_halves(target, source)
    source.dtype = np.int64
    del source
    graph.replay()
    assert target.tolist() == [1.5] * 4


@one_pe
def test_ptr_store_survives_dead_code_elimination():
    import numba

    get_view = numba.njit(lambda array: shmem.ptr(array, 0))

    @numba.njit(parallel=True)
    def store_in_parallel(array):
        shmem.ptr(array, 0)[:2] = 7
        remote = get_view(array)
        for index in numba.prange(2, 4):
            remote[index] = 4
            shmem.ptr(array, 0)[index] += 4

    @numba.njit
    def store_after_inlining(array, index):  # inlining a closure also eliminates dead code
        shmem.ptr(target=array, pe=0)[index] = (lambda: 9)()

    array = shmem.zeros(5, np.int64)
    store_in_parallel(array)
    store_after_inlining(array, 4)
    assert array.tolist() == [7, 7, 8, 8, 9]


@pytest.mark.pes(2)
def test_prange_load_after_wait_sees_remote_store():
    import numba

    @numba.njit
    def request_data(flag):
        shmem.atomic_add(flag, 1, 1)
        shmem.wait_until(flag, ">=", 1)

    @numba.njit(parallel=True)
    def receive(flag, invariant, overwritten, out):
        for index in numba.prange(len(out)):
            overwritten[index] = 1
            request_data(flag)
            out[index] = invariant[0] + overwritten[index]

    flag, invariant, overwritten = (shmem.zeros(1, np.int64) for _ in range(3))
    if shmem.my_pe() == 0:
        receive(flag, invariant, overwritten, out := np.zeros(1, np.int64))
        assert out.tolist() == [25]
    else:
        shmem.wait_until(flag, ">=", 1)
        shmem.p(invariant, 5, 0)
        shmem.p(overwritten, 20, 0)
        shmem.fence()
        shmem.p(flag, 1, 0)
    shmem.barrier_all()
