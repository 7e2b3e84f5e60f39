"""Every dtype and operator, special values, and equal bits."""

import tracemalloc

import numpy as np
import pytest
from collective_cases import (
    MODES,
    UFUNCS,
    get_tuning,
    make_runners,
    make_values,
    reduce_in_order,
    use_small_tuning,
)

import shmem

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64", "longdouble", ">f2"]
COMPLEX = ["complex64", "complex128", "clongdouble"]
OPERATORS = {
    "bool": [op for op in UFUNCS if op != "avg"],
    **dict.fromkeys([*INTEGERS, ">i4"], tuple(UFUNCS)),
    **dict.fromkeys(FLOATS, ("sum", "prod", "max", "min", "avg")),
    **dict.fromkeys(COMPLEX, ("sum", "prod", "avg")),
}
# Enough elements of any type for the wide loop, the narrow one and the scalar one.
COUNT = 256 + 32 + 7


def convert_to_dtype(name):
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def run_allreduce(source, op="sum"):
    target = np.empty_like(source)
    shmem.allreduce(target, source, op)
    return target


@pytest.mark.pes(3)
@pytest.mark.parametrize("name", OPERATORS)
def test_allreduce_every_operator_and_dtype_matches_numpy(name):
    dtype, my_pe = convert_to_dtype(name), shmem.my_pe()
    sources = [make_values(dtype, COUNT, pe) for pe in range(3)]
    for op in UFUNCS:
        if op not in OPERATORS[name]:
            with pytest.raises(TypeError, match=f"'{op}' is not defined for dtype"):
                run_allreduce(sources[my_pe], op)
        elif dtype.kind == "c" and op != "sum":  # NumPy rounds these in another order
            tolerance = 8 * np.finfo(dtype).eps
            assert np.allclose(
                run_allreduce(sources[my_pe], op), reduce_in_order(sources, op), tolerance, 0
            )
        else:
            assert np.array_equal(
                run_allreduce(sources[my_pe], op), reduce_in_order(sources, op)
            ), op


@pytest.mark.pes(2)
def test_exclusive_scan_on_first_pe_returns_identity():
    for name in ("bool", "int8", "uint64", ">i4", "float16", "bfloat16", "longdouble", "complex64"):
        source = make_values(convert_to_dtype(name), 5000, 0)
        for op in (op for op in OPERATORS[name] if op != "avg"):
            target = np.empty_like(source)
            shmem.scan(target, source, op, exclusive=True)
            if shmem.my_pe() == 0:
                assert (target == target[0]).all()
                target = reduce_in_order([target, source], op)
            assert np.array_equal(target, source), (name, op)


@pytest.mark.pes(3)
def test_allreduce_half_precision_rounds_once():
    for name, first in (("bfloat16", 256), ("float16", 2048)):
        for count in (1, COUNT, get_tuning().sliced):
            source = np.full(count, 1 if shmem.my_pe() else first, convert_to_dtype(name))
            assert (run_allreduce(source).astype(float) == first + 2).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_allreduce_every_half_precision_value_matches_numpy(name):
    all_values = np.arange(1 << 16, dtype=np.uint16)
    sources = [
        bits.view(convert_to_dtype(name)) for bits in (all_values, all_values * np.uint16(40503))
    ]
    for op in OPERATORS[name]:
        with np.errstate(invalid="ignore"):
            actual = run_allreduce(sources[shmem.my_pe()], op).astype(np.float32)
            assert np.array_equal(
                actual, reduce_in_order(sources, op).astype(np.float32), equal_nan=True
            )


@pytest.mark.pes(3)
def test_max_and_min_with_nan_on_any_pe_return_nan():
    for name in FLOATS:
        for owner_pe in range(3):
            source = np.full(COUNT, [-np.inf, 1, np.inf][shmem.my_pe()], convert_to_dtype(name))
            if shmem.my_pe() == owner_pe:
                source[::2] = np.nan
            for op, other in (("max", np.inf), ("min", -np.inf)):
                actual = run_allreduce(source, op).astype(float)
                assert np.isnan(actual[::2]).all() and (actual[1::2] == other).all()


@pytest.mark.pes(3)
def test_integer_reduction_wraps_but_average_is_exact():
    for dtype in INTEGERS:
        limits = np.iinfo(dtype)
        source = np.array([limits.min, limits.max], dtype)
        assert run_allreduce(source).tolist() == [limits.min, limits.max - 2]
        assert run_allreduce(source, "avg").tolist() == [limits.min, limits.max]
    assert run_allreduce(np.array([-(shmem.my_pe() == 0)]), "avg") == -1


@pytest.mark.pes(2)
def test_reduction_through_numpy_uses_bounded_memory():
    sources = [make_values(">i2", 2_000_000, pe) for pe in (0, 1)]
    data = shmem.array(sources[shmem.my_pe()])
    run_allreduce(data[:1], "avg")
    tracemalloc.start()
    shmem.allreduce(data, data, "avg")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < data.nbytes
    assert np.array_equal(data, (sources[0].astype("int32") + sources[1]) // 2)


@pytest.mark.pes(2, 3)
def test_reduction_with_non_temporal_stores_is_correct(monkeypatch):
    monkeypatch.setenv("SHMEM_STREAMING_SIZE", "1")
    my_pe, n, count = shmem.my_pe(), shmem.n_pes(), 20_011
    for dtype, op in (("float32", "sum"), ("float16", "avg"), ("int64", "avg")):
        sources = [make_values(dtype, n * count, pe) for pe in range(n)]
        source, buffer = shmem.array(sources[my_pe]), shmem.zeros(n * count + 8, dtype)
        expected = reduce_in_order(sources, op)
        for start in (0, 1, 8):
            target = buffer[start : start + n * count]
            shmem.allreduce(target, source, op)
            assert np.array_equal(target, expected)
            shmem.reduce_scatter(target[:count], source, op)
            assert np.array_equal(target[:count], np.split(expected, n)[my_pe])


@pytest.mark.pes(2)
def test_bool_reduction_treats_nonzero_byte_as_true():
    source = np.full(COUNT, 2 << shmem.my_pe(), np.uint8).view(bool)
    assert (run_allreduce(source, "and").view(np.uint8) == 1).all()
    assert not run_allreduce(source, "xor").any()


@pytest.mark.pes(3, 8)
def test_reduction_bits_are_independent_of_size_placement_mode_and_call(monkeypatch):
    use_small_tuning(monkeypatch)
    pe, n = shmem.my_pe(), shmem.n_pes()
    for dtype, op in (("float32", "sum"), ("float16", "avg"), ("complex64", "prod")):
        tiny = make_values(dtype, 7, pe) * np.dtype(dtype).type(3 ** (pe % 4))
        expected = run_allreduce(tiny, op)
        assert len(set(shmem.allgather_object(expected.tobytes()))) == 1
        huge = np.tile(tiny, 400 * n)
        for make in (np.array, shmem.array):
            source, target = make(huge), make(huge)
            for mode in MODES:
                call = lambda t=target, s=source, op=op, **how: shmem.allreduce(t, s, op, **how)  # noqa: E731
                for run in make_runners(mode, call):
                    target[:] = 0
                    run()
                    assert target.tobytes() == expected.tobytes() * 400 * n
            shmem.reduce_scatter(target[:2800], source, op)
            assert target[:2800].tobytes() == expected.tobytes() * 400
            shmem.scan(target, source, op)
            assert pe < n - 1 or target.tobytes() == expected.tobytes() * 400 * n
