"""kernels.scatter_reduce, against torch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import BIN, run_command

import shmem
from shmem import kernels

MODES = ["none", "add", "mul", "max", "min", "mean"]
TORCH_NAMES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
INDEX = np.array([[0, 1, 2, 1], [0, 1, 2, 0], [2, 2, 1, 0]])
SRC = np.arange(16, dtype=np.float32).reshape(4, 4)
ADDED = [[7, 3, 3, 21], [3, 9, 13, 6], [11, 12, 11, 3], [3, 3, 3, 3]]

# In a PE, since a kernel call starts a job.
one_pe = pytest.mark.pes(1)


def make_input():
    return np.full((4, 4), 3, np.float32)


def compute_expected(input, dim, index, src, mode, include_self=True):
    """Compute the result with torch, in a dtype that covers shmem's accumulator dtype."""
    torch = pytest.importorskip("torch")
    wide = {"float16": "f4", "uint32": "i8"}
    wide |= {np.dtype("g").name: "f8", np.dtype("G").name: "c16"}
    dtype = wide.get(input.dtype.name, input.dtype)
    base, values = (torch.from_numpy(array.astype(dtype, order="C")) for array in (input, src))
    indices = torch.from_numpy(index.astype(np.int64, order="C"))
    if mode == "none":
        result = torch.scatter(base, dim, indices, values)
    else:
        name = TORCH_NAMES[mode]
        result = torch.scatter_reduce(base, dim, indices, values, name, include_self=include_self)
    return result.numpy().astype(input.dtype)


def with_layout(array, layout):
    """Return `array` in `layout`: the same shape and, unless broadcast, the same values."""
    if layout == "transposed":
        return array.T.copy().T
    if layout == "strided":
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if layout == "reversed":
        return array[::-1].copy()[::-1]
    if layout == "broadcast last":
        return np.broadcast_to(array[..., :1], array.shape)
    if layout == "broadcast first":
        return np.broadcast_to(array[:1], array.shape)
    return array.copy()


WRITABLE = st.sampled_from(["contiguous", "contiguous", "transposed", "strided", "reversed"])
READABLE = WRITABLE | st.sampled_from(["contiguous", "broadcast last", "broadcast first"])


@st.composite
def draw_call(draw):
    ndim = draw(st.sampled_from([1, 2, 2, 3, 3, 4, 8]))
    dim = draw(st.integers(-ndim, ndim - 1))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = random.integers(1, {1: 40, 2: 20, 3: 7}.get(ndim, 4), ndim)
    margins = [random.integers(0, 2, ndim) * draw(st.booleans()) for _ in range(2)]
    input_shape, src_shape = shape + margins[0], shape + margins[1]
    input_shape[dim] = draw(st.sampled_from([1, 2, 5, 5, 300]))
    input, src = (random.normal(size=each).astype("f4") for each in (input_shape, src_shape))
    for array in (input, src):
        special = random.random(array.shape) < draw(st.sampled_from([0, 0, 0.1]))
        array[special] = random.choice([np.nan, np.inf, -np.inf], special.sum())
    index = random.integers(input_shape[dim], size=shape)
    input, index, src = (with_layout(array, draw(READABLE)) for array in (input, index, src))
    return input, dim, index, src


@one_pe
@pytest.mark.parametrize(
    ("mode", "include_self"), [*((mode, True) for mode in MODES), ("add", False)]
)
@settings(max_examples=30)
@given(draw_call(), st.sampled_from(["new", "separate", "input"]), WRITABLE)
def test_scatter_reduce_any_shape_and_layout_matches_torch(
    mode, include_self, call, target, layout
):
    input, dim, index, src = call
    expected = compute_expected(*call, mode, include_self)
    out = None if target == "new" else with_layout(np.full_like(input, -77), layout)
    if target == "input":
        input = out = with_layout(input, layout)
    before = input.copy()
    for _ in range(2):  # the second call takes the fast path
        fresh = kernels.scatter_reduce(input, dim, index, src, mode, include_self)
        np.testing.assert_array_equal(fresh, expected, strict=True)
    result = kernels.scatter_reduce(input, dim, index, src, mode, include_self, out)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert out is None or result is out
    if target != "input":
        np.testing.assert_array_equal(input, before)


# Each case compiles, so only a sample of the combinations runs.
@one_pe
@pytest.mark.parametrize(
    ("dtype", "mode", "include_self"),
    [
        ("bool", "add", True),
        ("uint32", "min", True),
        ("int64", "mean", False),
        ("float16", "add", True),
        ("complex64", "mul", True),
        *[("longdouble", mode, each) for mode in MODES for each in (True, False)],
        ("clongdouble", "add", True),
    ],
)
def test_scatter_reduce_other_dtypes_with_int32_index_match_torch(dtype, mode, include_self):
    random = np.random.default_rng(1)
    input, src = (random.integers(-100, 100, (rows, 9)).astype(dtype) for rows in (6, 5))
    if input.dtype.kind == "b":
        input, src = (random.random((rows, 9)) < 0.5 for rows in (6, 5))
    elif input.dtype.kind == "c":
        input, src = input.real % 5 + 1j * (input.real % 3), src.real % 4 - 1j * (src.real % 7)
    index = random.integers(6, size=(5, 9), dtype=np.int32)
    result = kernels.scatter_reduce(input, 0, index, src, mode, include_self)
    expected = compute_expected(input, 0, index, src, mode, include_self)
    if mode == "mean" and dtype == "longdouble":
        np.testing.assert_allclose(result, expected, rtol=1e-15, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


@one_pe
@pytest.mark.parametrize(("mode", "include_self"), [("add", False), ("mean", True), ("none", True)])
def test_scatter_reduce_large_arrays_threaded_or_in_place_match_torch(mode, include_self):
    random = np.random.default_rng(2)
    for shape, dim in [((701, 203), 0), ((9000, 5), 1), ((301, 403), 1), ((100_000,), 0)]:
        input, src = random.normal(size=(2, *shape)).astype("f4")
        full_index = random.integers(shape[dim], size=shape)
        for index in (
            full_index,
            with_layout(full_index, "broadcast last"),
            full_index[:7],
            full_index[..., :5],
        ):
            expected = compute_expected(input, dim, index, src, mode, include_self)
            in_place, values, reversed_input = input.copy(), src.copy(), input[::-1].copy()
            for first, second, out in [
                (in_place, src, in_place),
                (input, values, values),
                (reversed_input[::-1], src, reversed_input),
                (input, src, with_layout(src, "strided")),
            ]:
                kernels.scatter_reduce(first, dim, index, second, mode, include_self, out)
                assert np.array_equal(out, expected)


@one_pe
@pytest.mark.parametrize(
    ("dtype", "mode", "include_self"),
    [("f4", "mean", False), ("f2", "add", True), ("f4", "none", True)],
)
def test_scatter_reduce_long_rows_with_broadcast_index_match_torch(dtype, mode, include_self):
    random = np.random.default_rng(4)
    for slabs, rows, columns in [(1, 30, 4500), (3, 260, 520)]:
        input = random.normal(size=(slabs, rows, columns)).astype(dtype)
        targets = np.repeat(np.arange(14), np.arange(14))  # 0 to 13 source rows per target row
        entries = np.stack([random.permutation(targets) for _ in range(slabs)])[..., None]
        src = random.normal(size=(slabs, len(targets), columns)).astype(dtype)
        for indices in (entries[:1], entries):
            index = np.broadcast_to(indices, src.shape)
            call = 1, index, src, mode, include_self
            expected, in_place = compute_expected(input, *call), input.copy()
            assert np.array_equal(kernels.scatter_reduce(input, *call), expected)
            assert np.array_equal(kernels.scatter_reduce(in_place, *call, in_place), expected)
        entries[-1, 7] = rows
        with pytest.raises(IndexError, match=f"index {rows} at"):
            kernels.scatter_reduce(input, *call)


@one_pe
def test_scatter_reduce_rounding_and_nan_cases_give_known_values():
    def reduce_one_element(dtype, start, values, mode, include_self=True):
        index = np.zeros(len(values), np.int64 if dtype == "float32" else np.int32)  # as compiled
        arrays = np.array([start, 9], dtype), 0, index, np.array(values, dtype)
        first, untouched = kernels.scatter_reduce(*arrays, mode, include_self).tolist()
        assert untouched == 9
        return first

    assert reduce_one_element("float16", 2048, [1, 1], "add") == 2050
    assert reduce_one_element("int64", 77, [-3, -4], "mean", False) == -4
    assert reduce_one_element("int64", 77, [2**60, 2**60 + 2], "mean", False) == 2**60 + 1
    assert reduce_one_element("int64", 77, [-1] + [0] * 255, "mean", False) == -1
    assert reduce_one_element("float32", 0, [5, 6, 4], "none", False) == 4
    assert reduce_one_element("float32", 0, [5, 6, 4], "none") == 4
    assert np.isnan(reduce_one_element("float32", 1, [np.nan, 2], "max"))
    assert reduce_one_element("float32", np.nan, [1, 2], "add", include_self=False) == 3


@one_pe
def test_scatter_reduce_each_mode_alias_matches_torch():
    for code, mode in enumerate(MODES):
        expected = compute_expected(make_input(), 0, INDEX, SRC, mode)
        for name in (code, np.int64(code), mode.upper(), TORCH_NAMES.get(mode, mode)):
            assert np.array_equal(
                kernels.scatter_reduce(make_input(), 0, INDEX, SRC, name), expected
            )


@one_pe
def test_scatter_reduce_empty_and_zero_dimensional_arrays_are_accepted():
    for index in (np.zeros(0, int), np.zeros((0, 4), int), np.zeros((3, 0), int)):
        assert np.array_equal(
            kernels.scatter_reduce(make_input(), 0, index, SRC, "mean"), make_input()
        )
    one = kernels.scatter_reduce(np.array(3, "f4"), -1, np.array(0), np.array(4, "f4"), "add")
    assert one.shape == () and one == 7
    with pytest.raises(IndexError):
        kernels.scatter_reduce(make_input()[:0], 0, INDEX, SRC, "add")


@one_pe
@pytest.mark.parametrize(("dtype", "columns"), [("f4", 4), ("f4", 20_000), ("longdouble", 4)])
@pytest.mark.parametrize("invalid_index", [-1, 4, 2**32, -(2**63)])
def test_scatter_reduce_index_out_of_range_leaves_out_unchanged(invalid_index, dtype, columns):
    index = INDEX.copy()
    index[-1, -1] = invalid_index
    for indices in (
        index,
        with_layout(index, "strided"),
        np.broadcast_to(index[:, -1:], index.shape),
    ):
        for mode, include_self in [("add", True), ("add", False), ("mean", True), ("none", True)]:
            input, other = np.full((4, columns), 3, dtype), np.full((4, columns), -1, dtype)
            for out in (None, other, input, input[::-1]):
                with pytest.raises(IndexError, match=f"index {invalid_index} .*dimension 0.* 4"):
                    kernels.scatter_reduce(
                        input, 0, indices, SRC.astype(dtype), mode, include_self, out
                    )
                assert (input == 3).all() and (other == -1).all()


@one_pe
def test_scatter_reduce_cached_call_reads_current_arguments():
    random = np.random.default_rng(3)
    for iteration in range(3):
        input, src = random.normal(size=(2, 4, 4)).astype("f4")
        src, index = src if iteration else input, random.integers(4, size=(4, 4))
        for dim in (0, 1, -1, -2):
            for indices in (index, index.T, index[:2], with_layout(index, "broadcast last")):
                for mode in ("add", "mean"):
                    result = kernels.scatter_reduce(input, dim, indices, src, mode)
                    assert np.array_equal(result, compute_expected(input, dim, indices, src, mode))
    index[3, 2] = 4
    with pytest.raises(IndexError, match=r"index 4 at \[3, 2\]"):
        kernels.scatter_reduce(input, 0, index, src, "add")
    with pytest.raises(TypeError, match="dim must be an integer"):
        kernels.scatter_reduce(input, 0.0, index, src, "add")


@one_pe
def test_scatter_reduce_freed_array_raises_value_error():
    for columns in (4, 20_000):
        input = np.full((4, columns), 3, np.float32)
        valid = {"input": input, "index": INDEX, "src": SRC, "out": input.copy()}
        for parameter, value in valid.items():
            calls = [valid | {parameter: (freed := shmem.array(value))}]
            calls += [calls[0] | {"out": None}] * (parameter != "out")
            for arguments in calls * 2:
                kernels.scatter_reduce(dim=0, reduce="add", **arguments)
            shmem.free(freed)
            for arguments in calls:
                with pytest.raises(ValueError, match=f"{parameter} .* was freed"):
                    kernels.scatter_reduce(dim=0, reduce="add", **arguments)


@one_pe
def test_scatter_reduce_out_overlapping_argument_is_correct():
    src = SRC.copy()
    assert kernels.scatter_reduce(make_input(), 0, INDEX, src, "add", out=src).tolist() == ADDED
    both = SRC.copy()
    kernels.scatter_reduce(both, 0, INDEX, both, "add", out=both.T)
    assert np.array_equal(both.T, compute_expected(SRC, 0, INDEX, SRC, "add"))
    for size in (4, 100_000):
        index = np.roll(np.arange(size), -1)
        elements, src = index.view(np.float32)[:size], index.astype(np.float32)
        kernels.scatter_reduce(elements, 0, index, src, "none", out=elements)
        assert np.array_equal(elements, np.arange(size))


@one_pe
def test_scatter_reduce_invalid_arguments_raise_before_writing():
    out = np.full((4, 4), -1, np.float32)
    valid = {
        "input": make_input(),
        "dim": 0,
        "index": INDEX,
        "src": SRC,
        "reduce": "add",
        "out": out,
    }
    complex_arrays = {name: valid[name].astype("c8") for name in ("input", "src", "out")}
    cases = [
        (ValueError, "reduce must be", {"reduce": "median"}),
        (ValueError, "reduce must be", {"reduce": 6}),
        (TypeError, "reduce must be", {"reduce": ["add"]}),
        (TypeError, "reduce must be", {"reduce": 1.0}),
        (ValueError, "dim must be from -2 to 1", {"dim": 2}),
        (TypeError, "dim must be an integer", {"dim": 0.0}),
        (TypeError, "include_self", {"include_self": out}),
        (TypeError, "int32 or int64", {"index": INDEX.astype(float)}),
        (TypeError, "index must be a NumPy array", {"index": INDEX.tolist()}),
        (TypeError, "src is float64", {"src": SRC.astype(float)}),
        (TypeError, "out is float64", {"out": out.astype(float)}),
        (TypeError, "complex64 has no max", {"reduce": "max", **complex_arrays}),
        (TypeError, "byte order", {"input": SRC.astype(">f4"), "src": SRC.astype(">f4")}),
        (ValueError, "equal ndim", {"index": INDEX[0]}),
        (ValueError, "no larger than src", {"src": SRC[:2]}),
        (ValueError, "no larger than input", {"input": make_input()[:, :3], "out": None}),
        (ValueError, "shape", {"out": out[:3]}),
        (ValueError, "read-only", {"out": np.broadcast_to(out, out.shape)}),
    ]
    kernels.scatter_reduce(**valid | {"out": make_input(), "reduce": 1})
    for stream in (None, shmem.Stream()):
        for error, message, change in cases:
            with pytest.raises(error, match=message):
                kernels.scatter_reduce(**valid | change, stream=stream)
    assert (out == -1).all()


@one_pe
def test_scatter_reduce_on_stream_and_in_graph_matches_torch():
    input, index = make_input(), INDEX.copy()
    with shmem.Stream() as stream:
        result = kernels.scatter_reduce(input, 0, index, SRC, "add", stream=stream)
    assert result.tolist() == ADDED

    with shmem.capture() as graph:
        src, added = graph.temporary((4, 4), "float32"), graph.temporary((4, 4), "float32")
        shmem.copy(src, SRC)
        kernels.scatter_reduce(input, 0, index, src, "add", out=added)
        result = kernels.scatter_reduce(added, -1, index, src, "max")
    for _ in range(3):
        index[...] = (index + 1) % 4
        graph.replay()
        expected = compute_expected(
            compute_expected(input, 0, index, SRC, "add"), -1, index, SRC, "max"
        )
        assert np.array_equal(result, expected)
    index[0, 0] = 4
    with pytest.raises(IndexError):
        graph.replay()
    assert np.array_equal(result, expected)


def test_scatter_reduce_demo_six_modes_prints_checked_results():
    demo = run_command([BIN / "shmem-demo", "scatter-reduce"])
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.count("Result Correct") == 6
    assert "7 3 3 21\n3 9 13 6\n11 12 11 3\n3 3 3 3\n" in demo.stdout
