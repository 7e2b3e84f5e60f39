"""Element-wise kernels and matmul, against NumPy."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from ml_dtypes import bfloat16

import shmem
from shmem import kernels

pytestmark = pytest.mark.pes(1)
UFUNCS = {"scale": np.multiply}


def make_random_bits(dtype, size, seed=0):
    """Return uniformly random bits, so that NaN, infinities and overflow all occur."""
    raw = np.random.default_rng(seed).integers(0, 256, size * np.dtype(dtype).itemsize, np.uint8)
    return raw & 1 == 1 if dtype is bool else raw.view(dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == bfloat16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def check_ufunc(name, *inputs):
    with np.errstate(all="ignore"):
        expected = UFUNCS.get(name, getattr(np, name, None))(*inputs)
        for _ in range(4):  # the slow path first, then the fast path
            assert_same(getattr(kernels, name)(*inputs), expected)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("add", np.int64, np.int64),
        ("add", bool, bool),
        ("add", np.float16, np.float16),
        ("add", np.uint64, np.int8),
        ("subtract", np.uint8, np.uint8),
        ("subtract", np.complex64, np.float64),
        ("multiply", bfloat16, bfloat16),
        ("multiply", np.int16, np.int32),
        ("maximum", np.float32, np.float32),
        ("minimum", np.float16, bfloat16),
        ("minimum", np.uint64, np.uint64),
    ],
)
def test_elementwise_each_dtype_pair_matches_numpy(name, first, second):
    check_ufunc(name, make_random_bits(first, 5003, 1), make_random_bits(second, 5003, 2))


def test_elementwise_python_scalar_takes_array_dtype():
    check_ufunc("scale", make_random_bits(np.float16, 999), 0.1)
    check_ufunc("scale", make_random_bits(np.int8, 999), 0.1)
    small = make_random_bits(np.uint8, 999)
    for number in (3, 255):
        check_ufunc("subtract", number, small)
    for number in (256, -1, 1 << 70):
        with pytest.raises(ValueError, match=f"{number} does not fit uint8"):
            kernels.subtract(number, small)
    check_ufunc("add", make_random_bits(np.uint64, 9), (1 << 64) - 1)
    check_ufunc("add", small, np.int16(300))


def test_add_each_size_and_block_count_writes_only_out():
    x, y = make_random_bits(np.int32, 300, 1), make_random_bits(np.int32, 300, 2)
    for size in range(len(x)):
        for blocks in (None, 3):
            out = np.full(300, -7, np.int32)
            kernels.add(x[:size], y[:size], out[:size], blocks=blocks)
            assert_same(out, np.concatenate([x[:size] + y[:size], np.full(300 - size, -7, "i4")]))


@st.composite
def draw_view_spec(draw, shape):
    """Draw the transposition and key that select a view of `shape` from a 12 x 12 x 12 array."""
    order = draw(st.permutations(range(3)))
    key = [draw(st.integers(0, 1)) for _ in range(3 - len(shape))]
    for extent in shape:
        step, start = draw(st.sampled_from([1, 1, 2, -1])), draw(st.integers(0, 1))
        key.append(slice(start, start + extent * abs(step), abs(step)) if step > 0 else None)
        key[-1] = key[-1] or slice(-1, -1 - extent, -1)
    return draw(st.integers(0, 1)), order, (*key, ...)


@settings(max_examples=300)
@given(st.data(), arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=5))
def test_add_broadcast_strided_and_overlapping_views_matches_numpy(data, shapes):
    specs = [
        data.draw(draw_view_spec(shape)) for shape in (*shapes.input_shapes, shapes.result_shape)
    ]
    blocks = data.draw(st.sampled_from([None, 2]))
    actual = make_random_bits(np.int32, 2 * 12**3).reshape(2, 12, 12, 12)
    expected = actual.copy()
    for _ in range(2):
        x, y, out = (actual[base].transpose(order)[key] for base, order, key in specs)
        assert kernels.add(x, y, out=out, blocks=blocks) is out
        x, y, out = (expected[base].transpose(order)[key] for base, order, key in specs)
        out[...] = np.add(x, y)
    assert_same(actual, expected)


def test_add_long_rows_at_each_alignment_matches_numpy():
    x = make_random_bits(np.int32, 1100)
    for start in range(17):
        out = np.zeros_like(x)
        kernels.add(x[start:], x[: 1100 - start], out[start:])
        assert_same(out, np.concatenate([np.zeros(start, "i4"), x[start:] + x[: 1100 - start]]))


def test_add_row_count_changed_between_calls_matches_numpy():
    cube = make_random_bits(np.int32, 700 * 4 * 3).reshape(700, 4, 3)
    flat = make_random_bits(np.int32, 2100, 1)
    for rows in (5, 5, 5, 6, 7, 4, 1, 1, 0, 0, 2, 3, 700, 515):
        x = cube[:rows]
        for pair in [
            (x[:, :3, 0], flat[:3]),
            (x[:, 0], x[:, 0, :1]),
            (cube[:1, 0], x[:, 1]),
            (x[:, 0, :1], cube[:1, 0]),
            (flat[: 2 * rows : 2], flat[:rows]),
            (x.transpose(0, 2, 1), x.transpose(0, 2, 1)[::-1]),
            (x.T, x.T),
            (x[:, 0].T, x[:, 1].T),
            (x[:, 0].T, flat[: 3 * rows].reshape(3, rows)),
        ]:
            expected = np.add(*pair)
            assert_same(result := kernels.add(*pair), expected)
            assert result.flags.c_contiguous == expected.flags.c_contiguous
            out = np.full((len(expected) + 1, *expected.shape[1:]), -7, np.int32)
            assert_same(kernels.add(*pair, out[:-1], blocks=3), expected)
            assert (out[-1] == -7).all()


def test_add_fast_path_detects_overlap_and_freed_arrays():
    memory = shmem.array(np.arange(400, dtype=np.int32))
    for step in (1, 2):
        for shift in (200, 200, 200, 200, 0, 1, 2):
            x, out = memory[:200:step], memory[shift : shift + 200 : step]
            expected = x + x
            assert_same(kernels.add(x, x, out), expected)
    x, out = memory[:200:2], memory[200::2]
    shmem.free(memory)
    with pytest.raises(ValueError, match="freed"):
        kernels.add(x, x, np.zeros(200, np.int32)[::2])


@pytest.mark.parametrize("shape", [(700_001,), (3, 331, 701)])
def test_add_large_arrays_on_thread_pool_matches_numpy(shape):
    x = make_random_bits(np.int32, np.prod(shape)).reshape(shape)
    y = x[..., ::-1]
    for blocks in (None, 7, 7):
        assert_same(kernels.add(x, y, blocks=blocks), x + y)
    expected = x + x
    assert_same(kernels.add(x, x, x), expected)


def test_cast_and_fill_each_dtype_match_numpy_or_raise():
    doubles = np.random.default_rng(0).normal(0, 40, 50_000)
    doubles[0] = 1 + 2**-11 + 2**-40  # rounding through float32 would give 1
    for dtype in (np.float16, "bfloat16", np.int32, bool):
        assert_same(kernels.cast(doubles, dtype), doubles.astype(dtype))
    out = np.zeros((4, 6), np.int16)
    kernels.fill(out[:, ::2], 7.9)
    assert out.tolist() == [[7, 0] * 3] * 4
    with pytest.raises(ValueError, match="70000 does not fit int16"):
        kernels.fill(out, 70000)
    with pytest.raises(TypeError, match="complex128"):
        kernels.cast(doubles * 1j, np.float64)


def test_repeated_calls_run_no_python_and_keep_checks():
    x, out, counts = np.ones(5, "f4"), np.zeros(5, "f4"), np.zeros(5, np.int16)

    def run_calls(value):
        kernels.fill(counts, value)
        kernels.fill(value=value / 2, out=x)
        kernels.add(x, y=x, out=out, stream=None)

    for value in range(3):
        run_calls(value)
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    run_calls(7)
    sys.setprofile(None)
    assert frames == ["run_calls"] and counts.tolist() == out.tolist() == [7] * 5
    with pytest.raises(ValueError, match="70000 does not fit int16"):
        kernels.fill(counts, 70000)
    for arguments, keywords in [((x,), {}), ((x, x), {"x": x}), ((x, x), {"output": out})]:
        with pytest.raises(TypeError, match="argument"):
            kernels.add(*arguments, **keywords)


def test_add_wider_out_receives_rounded_result():
    x, out = np.array([2048, 1], np.float16), np.zeros(2, np.float32)
    assert kernels.add(x, x[::-1], out).tolist() == [2048, 2048]


def test_add_on_stream_and_in_graph_matches_numpy():
    a, b = make_random_bits(np.int32, 1001, 1), make_random_bits(np.int32, 1001, 2)
    out, stream = np.zeros((2, 1001), np.int32), shmem.Stream()
    with shmem.capture() as graph:
        c = graph.temporary(1001, "int32")
        kernels.add(a, b, out=c)
        kernels.add(c, c[::-1], out=c)
        kernels.add(c, b, out=out)
    assert not out.any()
    for _ in range(2):
        kernels.add(a, b, a, stream=stream)
        graph.replay(stream=stream)
        stream.synchronize()
        assert_same(out, np.stack([(a + b) + (a + b)[::-1] + b] * 2))


def test_add_invalid_arguments_raise_before_writing():
    x, out = np.ones(4, np.int32), np.zeros(4, np.int32)
    read_only = np.broadcast_to(out, 4)
    for error, message, arguments in [
        (ValueError, "do not broadcast", (x, x[:3], out)),
        (ValueError, r"out has shape \(1,\)", (x, x, out[:1])),
        (ValueError, "read-only", (x, x, read_only)),
        (ValueError, "blocks must be from 1", (x, x, out, 0)),
        (TypeError, "cannot be stored in an out of int32", (x, 0.5, out)),
        (TypeError, "not list", (x, [1, 2, 3, 4], out)),
        (TypeError, "byte order", (x, x.astype(">i4"), out)),
        (TypeError, "kernels compute with", (x, x.astype(np.longdouble))),
        (TypeError, "missing", (x,)),
        (TypeError, "Stream", (x, x, out, None, "stream")),
    ]:
        with pytest.raises(error, match=message):
            kernels.add(*arguments)
    assert not out.any()


@pytest.mark.parametrize(
    "shapes", [((3, 4), (4, 5)), ((4,), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((4,), (4,))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.float16, bfloat16])
def test_matmul_each_shape_and_dtype_matches_numpy(shapes, dtype):
    a, b = (np.random.default_rng(0).integers(0, 20, shape).astype(dtype) for shape in shapes)
    expected = np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)
    for _ in range(3):
        assert_same(kernels.matmul(a, b), expected)
    with shmem.capture() as graph:
        out = kernels.matmul(a, b, graph.temporary(expected.shape, dtype))
        shmem.copy(result := np.zeros_like(expected), out)
    graph.replay()
    assert_same(result, expected)


def test_matmul_small_product_any_out_layout_matches_numpy():
    a, b = np.arange(12.0).reshape(3, 4), np.arange(8.0).reshape(4, 2)
    for out in [np.zeros((3, 2)), np.zeros((2, 3)).T, np.zeros((3, 2), "f4")] * 3:
        assert kernels.matmul(a, b, out) is out and np.array_equal(out, a @ b)
    assert np.isnan(kernels.matmul(np.zeros((1, 1)), np.full((1, 3), np.nan))).all()


def test_matmul_on_stream_validates_at_call_and_allows_in_place():
    a = np.arange(9.0).reshape(3, 3)
    expected = a @ a.T
    with shmem.Stream() as stream:
        with pytest.raises(ValueError, match="cannot be multiplied"):
            kernels.matmul(a, a[:2], stream=stream)
        with pytest.raises(ValueError, match="out has shape"):
            kernels.matmul(a, a, a[:2], stream=stream)
        with pytest.raises(TypeError, match="cannot be stored"):
            kernels.matmul(a, a, a.astype(int), stream=stream)
        kernels.matmul(a, a.T, a, stream=stream)
    assert_same(a, expected)
