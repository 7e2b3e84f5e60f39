import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openshmem_paths import both_paths, both_paths_with_fallback, local_pes

import shmem

pytestmark = pytest.mark.multi_host(2, 3)

INTEGERS = [f"{kind}{width}" for kind in "iu" for width in (1, 2, 4, 8)]
ORACLES = {
    "set": lambda old, value: value,
    "inc": lambda old, value: old + 1,
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def make_call_forms(op, element, value, pe, fetch):
    """Return each call form of the operation, and whether it returns the old value."""
    values = () if op == "inc" else (value,)
    fetch_name = "atomic_swap" if op == "set" else f"atomic_fetch_{op}"
    yield lambda: getattr(shmem, f"atomic_{op}")(element, *values, pe), False
    yield lambda: getattr(shmem, fetch_name)(element, *values, pe), True
    yield (
        lambda: getattr(shmem, f"{fetch_name}_nbi")(fetch, element, *values, pe) or fetch[0],
        True,
    )
    yield lambda: shmem.atomic_op(element, value, op.upper(), pe), False
    yield lambda: shmem.atomic_fetch_op(element, value, shmem.AMO(op), pe), True
    yield lambda: shmem.atomic_fetch_op_nbi(fetch, element, value, op, pe) or fetch[0], True


@pytest.mark.pes(2)
@both_paths
@pytest.mark.single_host("accesses a peer through shared memory")
def test_atomics_every_operation_and_dtype_match_numpy():
    other = 1 - shmem.my_pe()
    for dtype in [*INTEGERS, "f4", "f8"]:
        is_float = dtype[0] == "f"
        values = [-2.5, 0.1, 3] if is_float else [np.iinfo(dtype).min, 5, np.iinfo(dtype).max]
        array, fetch = shmem.full(3, 77, dtype), np.zeros(1, dtype)
        peer_values, element = shmem.ptr(array, other), array[1:2]
        for op in ("set", "inc", "add") if is_float else ORACLES:
            for old, value in zip(values * 2, values + values[::-1], strict=True):
                expected = ORACLES[op](np.array([old], dtype), np.array([value], dtype))[0]
                for call, fetches in make_call_forms(op, element, value, other, fetch):
                    peer_values[1] = old
                    assert call() == (np.array(old, dtype).item() if fetches else None)
                    assert peer_values.tolist() == [77, expected, 77]
                    assert shmem.atomic_fetch(element, other) == expected
        if not is_float:
            low, _, high = values
            peer_values[1] = high
            assert shmem.atomic_compare_swap(element, low, 1, other) == high
            shmem.atomic_compare_swap_nbi(fetch, element, high, low, other)
            assert fetch[0] == high
            shmem.atomic_fetch_nbi(fetch, element, other)
            assert fetch[0] == low


@pytest.mark.pes(8)
def test_atomics_under_contention_are_exact():
    rounds, threads, n = 500, 2, shmem.n_pes()
    tickets, by_swap, total = shmem.zeros(1, int), shmem.zeros(1, "u4"), shmem.zeros(1, "f4")

    def update_counters(_):
        taken = []
        for _ in range(rounds):
            taken.append(shmem.atomic_fetch_inc(tickets, 0))
            shmem.atomic_add(total, 0.5, 0)
            seen = 0
            while (actual := shmem.atomic_compare_swap(by_swap, seen, seen + 1, 0)) != seen:
                seen = actual
        return taken

    shmem.quiet()
    shmem.barrier_all()
    with ThreadPoolExecutor(threads) as pool:
        own_values = np.concatenate(list(pool.map(update_counters, range(threads))))
    all_values = np.empty(n * own_values.size, int)
    shmem.fcollect(all_values, own_values)
    assert sorted(all_values) == list(range(n * threads * rounds))
    assert shmem.g(by_swap, 0) == 2 * shmem.g(total, 0) == all_values.size


@pytest.mark.pes(2)
@both_paths_with_fallback
@pytest.mark.single_host("accesses a peer through shared memory")
def test_atomics_with_invalid_arguments_write_nothing():
    _, _, pe = local_pes()
    raw = shmem.zeros(32, "u1")
    element, real = raw[:4].view("i4"), raw[8:12].view("f4")
    for error, message, call in [
        (ValueError, "misaligned", lambda: shmem.atomic_inc(raw[1:5].view("i4"), pe)),
        (ValueError, "one element", lambda: shmem.atomic_inc(raw, pe)),
        (ValueError, "one element", lambda: shmem.atomic_inc(raw[:0], pe)),
        (ValueError, "symmetric heap", lambda: shmem.atomic_inc(np.zeros(1, int), pe)),
        (ValueError, "from 0 to 1", lambda: shmem.atomic_inc(element, 2)),
        (ValueError, "does not fit", lambda: shmem.atomic_set(element, 2**31, pe)),
        (ValueError, "does not fit", lambda: shmem.atomic_set(raw[:1], np.int64(-1), pe)),
        (ValueError, "does not fit", lambda: shmem.atomic_set(real, 1e300, pe)),
        (ValueError, "must be one of", lambda: shmem.atomic_op(element, 1, "mul", pe)),
        (TypeError, "integer", lambda: shmem.atomic_add(element, 1.5, pe)),
        (TypeError, "float32", lambda: shmem.atomic_add(real, "1", pe)),
        (TypeError, "integers", lambda: shmem.atomic_xor(real, 1, pe)),
        (TypeError, "integers", lambda: shmem.atomic_inc(raw[:2].view("f2"), pe)),
        (TypeError, "integers", lambda: shmem.atomic_inc(raw[:4].view(">i4"), pe)),
        (TypeError, "fetch is", lambda: shmem.atomic_fetch_inc_nbi(np.zeros(1), element, pe)),
        (TypeError, "NumPy array", lambda: shmem.atomic_fetch_inc_nbi(None, element, pe)),
        (TypeError, "NumPy array", lambda: shmem.atomic_inc(raw[0], pe)),
    ]:
        with pytest.raises(error, match=message):
            call()
    shmem.barrier_all()
    assert not raw.any()


@pytest.mark.pes(2)
def test_replay_with_non_fetching_atomics_applies_them():
    counter = shmem.zeros(1, int)
    with shmem.capture() as graph:
        shmem.atomic_add(counter, 3, 0)
        with pytest.raises(shmem.CaptureError):
            shmem.atomic_fetch_inc(counter, 0)
    graph.replay(times=5)
    shmem.barrier_all()
    assert shmem.g(counter, 0) == 30
