"""The matrix products that communicate, against NumPy."""

import numpy as np
import pytest

import shmem
from shmem import kernels

NAMES = ["matmul_allreduce", "matmul_reduce_scatter", "allgather_matmul"]


def make_operands(member, shape, dtype="float32", seed=0):
    """Return small integers, so that every summation order gives the same bits."""
    random, (m, k, n) = np.random.default_rng([member, seed]), shape
    return [random.integers(-4, 5, each).astype(dtype) for each in ((m, k), (k, n))]


def compute_expected(name, rank, n_pes, *options):
    all_operands = [make_operands(member, *options) for member in range(n_pes)]
    if name == "allgather_matmul":
        return np.concatenate([a for a, _ in all_operands]) @ all_operands[rank][1]
    total = sum(a @ b for a, b in all_operands)
    return total if name == "matmul_allreduce" else np.split(total, n_pes)[rank]


@pytest.mark.pes(1, 2, 3, 5)
def test_fused_any_shape_and_out_layout_matches_numpy():
    rank, n_pes = shmem.my_pe(), shmem.n_pes()
    for name in NAMES:
        for shape in [
            (n_pes, 3, 5),
            (30 * n_pes, 7, 1201),
            (0, 2, 3),
            (n_pes, 0, 3),
            (n_pes, 3, 4),
        ]:
            (a, b), expected = (
                make_operands(rank, shape),
                compute_expected(name, rank, n_pes, shape),
            )
            in_heap, private = shmem.empty(expected.shape, "float32"), np.empty_like(expected)
            transposed = np.empty(expected.shape[::-1], np.float32).T
            for out in (in_heap, private, private if rank else in_heap, transposed):
                out[...] = -777
                assert getattr(kernels, name)(a, b, out) is out
                assert np.array_equal(out, expected)
            result = getattr(kernels, name)(np.asfortranarray(a), b.repeat(2, 1)[:, ::2])
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.pes(2)
@pytest.mark.parametrize("dtype", ["int32", "float16", "complex128"])
def test_fused_other_dtypes_match_numpy(dtype):
    rank, options = shmem.my_pe(), ((4, 3, 5), dtype)
    for name in NAMES:
        result = getattr(kernels, name)(*make_operands(rank, *options))
        np.testing.assert_array_equal(
            result, compute_expected(name, rank, 2, *options), strict=True
        )


@pytest.mark.pes(3)
@pytest.mark.parametrize("size", [20, 80])
def test_fused_on_team_with_out_overlapping_operand_matches_numpy(size):
    if shmem.my_pe() == 1:
        return
    team, shape = shmem.Team.from_pes([2, 0]), (size, size, size)
    for name in NAMES:
        expected = compute_expected(name, team.my_pe(), 2, shape)
        for start in (0, size):
            stacked = np.concatenate(make_operands(team.my_pe(), shape))
            out = stacked[start * (len(expected) < 2 * size) :][: len(expected)]
            getattr(kernels, name)(stacked[:size], stacked[size:], out, team)
            assert np.array_equal(out, expected)


@pytest.mark.pes(2)
@pytest.mark.parametrize("name", NAMES)
def test_fused_concurrent_streams_and_eager_calls_use_separate_scratch(name):
    rank, kernel, streams = shmem.my_pe(), getattr(kernels, name), [shmem.Stream(), shmem.Stream()]
    inner, columns = (7000, 3) if name == "allgather_matmul" else (3, 14000)  # 2 MiB between
    calls = [((40 + 2 * (seed // 2), inner, columns), "float32", seed) for seed in range(9)]
    results = [
        kernel(*make_operands(rank, *call), stream=[*streams, None][call[2] % 3]) for call in calls
    ]
    for stream in streams:
        stream.synchronize()
    for call, result in zip(calls, results, strict=True):
        assert np.array_equal(result, compute_expected(name, rank, 2, *call))


@pytest.mark.pes(2, 3)
@pytest.mark.parametrize("shape", [(8, 16, 12), (80, 40, 60)])
def test_fused_tensor_parallel_graph_matches_numpy(shape):
    rank, n_pes = shmem.my_pe(), shmem.n_pes()
    x, up = make_operands(rank, shape)
    down = up.T.copy()
    with shmem.capture() as graph:
        hidden = graph.temporary((len(x) * n_pes, len(down)), "float32")
        kernels.allgather_matmul(x, up, out=hidden)
        row_block = kernels.matmul_reduce_scatter(hidden, down)
        total = kernels.matmul_allreduce(hidden, down)
    ups = [make_operands(member, shape)[1] for member in range(n_pes)]
    for seed in range(3):
        xs = [make_operands(member, shape, seed=seed)[0] for member in range(n_pes)]
        x[...] = xs[rank]
        graph.replay()
        expected = sum(np.concatenate(xs) @ weights @ weights.T for weights in ups)
        assert np.array_equal(total, expected) and np.array_equal(
            row_block, np.split(expected, n_pes)[rank]
        )


@pytest.mark.pes(2)
def test_fused_invalid_arguments_raise_before_writing():
    a, b = make_operands(shmem.my_pe(), (4, 3, 5))
    for name in NAMES:
        kernel, expected = (
            getattr(kernels, name),
            compute_expected(name, shmem.my_pe(), 2, (4, 3, 5)),
        )
        out = np.full_like(expected, -777)
        cases = [
            (TypeError, "a must be a NumPy array", (a.tolist(), b, out)),
            (TypeError, "b is float64", (a, b.astype(float), out)),
            (TypeError, "numbers", (a > 0, b > 0)),
            (ValueError, "shapes", (a, b.T, out)),
            (ValueError, "shapes", (a[0], b, out)),
            (ValueError, "out has shape", (a, b, out.T)),
            (TypeError, "out is float64", (a, b, out.astype(float))),
            (ValueError, "read-only", (a, b, np.broadcast_to(out, out.shape))),
            (TypeError, "team", (a, b, out, 0)),
            (ValueError, "invalid", (a, b, out, shmem.TEAM_INVALID)),
            (TypeError, "stream", (a, b, out, None, 0)),
        ]
        for error, message, arguments in cases:
            with pytest.raises(error, match=message):
                kernel(*arguments)
        assert (out == -777).all()
        assert np.array_equal(kernel(a, b), expected)
    with pytest.raises(ValueError, match="3 rows of a do not divide among 2"):
        kernels.matmul_reduce_scatter(a[:3], b)


@pytest.mark.pes(2)
@pytest.mark.parametrize("name", NAMES)
def test_fused_argument_error_on_one_pe_makes_next_call_mismatch(name):
    a, b = make_operands(shmem.my_pe(), (4, 3, 5))
    if shmem.my_pe() == 0:
        with pytest.raises(ValueError):
            getattr(kernels, name)(a, b.T)
    with pytest.raises(shmem.MismatchError):
        getattr(kernels, name)(a, b)


@pytest.mark.pes(1)
def test_fused_freed_array_raises_value_error():
    for name in NAMES:
        for shape in [(4, 3, 5), (80, 3, 80)]:
            valid = [*make_operands(0, shape), compute_expected(name, 0, 1, shape)]
            for position, value in enumerate(valid):
                arguments = valid.copy()
                arguments[position] = shmem.array(value)
                getattr(kernels, name)(*arguments)
                shmem.free(arguments[position])
                with pytest.raises(ValueError, match="was freed"):
                    getattr(kernels, name)(*arguments)


@pytest.mark.pes(2)
def test_fused_argument_error_in_failed_job_has_no_context():
    a, b = make_operands(0, (4, 3, 5))
    with pytest.raises(shmem.MismatchError):
        kernels.matmul_allreduce(a[: 2 + shmem.my_pe()], b)
    with pytest.raises(ValueError, match="shapes") as error_info:
        kernels.matmul_allreduce(a, b.T)
    assert error_info.value.__context__ is None


@pytest.mark.pes(1)
def test_layout_cache_different_layouts_get_different_entries():
    calls = []

    @shmem.layout_cache
    def plan(first, second, option):
        calls.append(option)
        return len(calls)

    x, y, in_heap = np.zeros(8), np.zeros(8), shmem.zeros(8, float)
    plan(x, y, "warm")
    others = [x, y[:4], y[::-1], y.view("i8"), np.broadcast_to(y, 8), None]
    distinct_calls = [
        (x, y, 1000),
        (x, y, 1001),
        (x, y, "a"),
        *((x, other, 1000) for other in others),
    ]
    distinct_calls += [(x[:4], x[2:6], 1), (x[:4], x[4:], 1)]
    values = [plan(*call) for call in distinct_calls]
    assert len(set(values)) == len(values)
    assert [plan(*call) for call in distinct_calls] == values
    assert plan(np.ones(8), np.ones(8), int("1000")) == values[0]
    assert plan(x, y, [1]) != plan(x, y, [1])
    with shmem.capture():
        assert plan(x, y, 1000) != values[0]
    assert plan(x, in_heap, 1000) == values[0]
    shmem.free(in_heap)
    assert plan(x, in_heap, 1000) not in values


@pytest.mark.pes(1)
def test_scratch_released_array_is_reused_per_slot():
    shmem.init(heap_size="1MiB")
    first = shmem.scratch((4, 5), "int32")
    assert (first.shape, first.dtype) == ((4, 5), np.int32)
    assert not first.base.flags.owndata
    address, first = first.ctypes.data, first[1:]
    assert not np.shares_memory(first, shmem.scratch(3))
    del first
    first = shmem.scratch(3)
    assert first.ctypes.data == address
    assert not np.shares_memory(first, shmem.scratch(3, slot="other"))
    with shmem.capture():
        assert shmem.is_capturing() and not np.shares_memory(first, shmem.scratch(3))
    assert not shmem.is_capturing()
    addresses = set()
    for _ in range(10):
        with shmem.capture():
            addresses.add(shmem.scratch(1000).ctypes.data)
    assert len(addresses) == 1
    oversized = shmem.scratch(1 << 31, "uint8")
    assert oversized.size == 1 << 31 and oversized.base.flags.owndata
