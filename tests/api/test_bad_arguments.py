"""Invalid arguments to collectives, on all PEs or on some, and mismatched calls."""

from functools import partial

import numpy as np
import pytest
from collective_cases import get_tuning

import shmem


def make_invalid_calls(target):
    """Return (error, message, function, *arguments) for 3 PEs and a target of 6 int64."""
    source, one = np.arange(6), [1, 1, 1]
    read_only, objects, text = np.broadcast_to(0, 6), np.array([None] * 6), np.array(["a"] * 6)
    flags, floats = np.ones(6, bool), np.ones(6)
    allreduce, alltoallv = (
        partial(shmem.allreduce, target),
        partial(shmem.alltoallv, target, source),
    )
    return [
        (ValueError, "target has 6 elements but needs 18", shmem.allgather, target, source),
        (ValueError, "target has 5 elements but needs 6", shmem.allreduce, target[:5], source),
        (ValueError, "target has 1 elements", shmem.reduce_scatter, target[:1], source),
        (ValueError, "target has 5 elements", shmem.broadcast, target[:5], source, 0),
        (ValueError, "target has 5 elements", shmem.collect, target[:5], source),
        (ValueError, "do not divide", shmem.alltoall, target, source[:5]),
        (ValueError, "source has 6 elements but needs 9", shmem.alltoall, target, source, 3),
        (ValueError, "size must be from 0", shmem.broadcast, target, source, 0, -1),
        (ValueError, "root must be from 0 to 2, not 3", shmem.broadcast, target, source, 3),
        (ValueError, "not -1", shmem.reduce_to, target, source, -1),
        (TypeError, "root must be an integer", shmem.broadcast, target, source, 0.0),
        (TypeError, "root must be an integer", shmem.gather, target, source, None),
        (ValueError, "target is read-only", shmem.allreduce, read_only, source),
        (TypeError, "int64 but the source is float64", allreduce, floats),
        (TypeError, "source must be a NumPy array, .* not list", allreduce, [0] * 6),
        (TypeError, "target must be a NumPy array", shmem.allreduce, None, source),
        (ValueError, "op must be one of sum, prod", allreduce, source, "mean"),
        (TypeError, "op must be one of", allreduce, source, np.add),
        (TypeError, "stream must be", partial(allreduce, stream=1), source),
        (TypeError, "team must be", partial(allreduce, team=[0, 1, 2]), source),
        (ValueError, "team is invalid", shmem.barrier, shmem.TEAM_INVALID),
        (TypeError, "Python objects", shmem.broadcast, objects, objects, 0),
        (TypeError, "cannot reduce dtype", shmem.allreduce, text, text),
        (TypeError, "not defined for dtype bool", shmem.allreduce, flags, flags, "avg"),
        (ValueError, "cannot use 'avg'", shmem.scan, target, source, "avg", True),
        (ValueError, "one entry for each of 3 PEs", alltoallv, [1, 1]),
        (ValueError, "send_counts", alltoallv, [1, -1, 1]),
        (ValueError, "send_counts", alltoallv, [1, 1 << 64, 1]),
        (ValueError, "negative", alltoallv, np.array([1, -1, 1])),
        (ValueError, "in the source", alltoallv, [3, 3, 1]),
        (ValueError, "in the source", alltoallv, [(1 << 63) - 1] * 3),
        (ValueError, "in the source", alltoallv, one, None, [0, 1, (1 << 63) - 1]),
        (ValueError, "in the target", alltoallv, one, [1, 1, 5]),
        (ValueError, "in the target", alltoallv, one, one, None, [0, 1, 6]),
        (ValueError, "overlap", alltoallv, one, one, None, [0, 1, 0]),
        (TypeError, "must be an integer", alltoallv, [1.0, 1, 1]),
        (TypeError, "must hold integers", alltoallv, np.ones(3)),
        (TypeError, "sequence of integers", alltoallv, None),
        (TypeError, "sequence of integers", alltoallv, {0: 1, 1: 1, 2: 1}),
        (ValueError, "first axis", shmem.alltoallv, target.reshape(3, 2), source, one),
    ]


def fill_call_cache():
    """Cache valid calls, so that each invalid call reaches the fast path first."""
    target, source, one = np.zeros(18, int), np.zeros(6, int), [1, 1, 1]
    for call in (shmem.allgather, shmem.allreduce, shmem.reduce_scatter, shmem.alltoall):
        call(target, source)
    shmem.broadcast(target, source, 0)
    for rest in ((), (one,), (None, [0, 1, 2]), (one, None, [0, 1, 2])):
        shmem.alltoallv(target, source, one, *rest)


def gather_ranks():
    pes = np.zeros(shmem.n_pes(), int)
    shmem.allgather(pes, np.array([shmem.my_pe()]))
    return pes.tolist()


@pytest.mark.pes(3)
def test_collective_invalid_on_all_pes_writes_nothing_and_job_continues():
    target = np.full(6, -1)
    for _ in ("cold", "cached"):
        for error, message, function, *arguments in make_invalid_calls(target):
            with pytest.raises(error, match=message):
                function(*arguments)
            assert (target == -1).all()
        fill_call_cache()
    assert gather_ranks() == [0, 1, 2]


@pytest.mark.pes(2)
def test_collective_on_fast_path_with_freed_array_raises():
    freed, live = shmem.zeros(4), shmem.zeros(4)
    shmem.allreduce(freed, live)
    shmem.free(freed)
    for arguments in ((freed, live), (live, freed[:2]), (freed[::2], live[:2])):
        with pytest.raises(ValueError, match="was freed"):
            shmem.allreduce(*arguments)


@pytest.mark.pes(2)
def test_alltoallv_with_invalid_counts_raises_before_submit_or_capture():
    target, source = np.zeros(2), np.ones(2)
    with shmem.Stream() as stream, pytest.raises(ValueError, match="in the source"):
        shmem.alltoallv(target, source, [2, 1], stream=stream)
    with shmem.capture(), pytest.raises(ValueError, match="in the source"):
        shmem.alltoallv(target, source, [2, 1])
    assert gather_ranks() == [0, 1]


@pytest.mark.pes(3)
@pytest.mark.parametrize("call", ["allreduce", "alltoallv"])
def test_collective_after_caught_argument_error_raises_mismatch(call):
    target, source = np.zeros(3), np.ones(3)
    rest = ([1, 1, 1], [1, 1, 1]) if call == "alltoallv" else ()
    getattr(shmem, call)(target, source, *rest)
    target[:] = -1
    if shmem.my_pe() == 1:
        with pytest.raises(ValueError):
            getattr(shmem, call)(target[:2], source, *rest)
    with pytest.raises(shmem.MismatchError, match="refused for bad arguments"):
        getattr(shmem, call)(target, source, *rest)
    assert (target == -1).all()


MISMATCHES = {
    "count": ("count=", lambda t, s, mismatched: shmem.allreduce(t, s[mismatched:])),
    "empty": ("count=0", lambda t, s, mismatched: shmem.allreduce(t, s[:0] if mismatched else s)),
    "dtype": (
        "uint32",
        lambda t, s, mismatched: shmem.allreduce(*(a.view("iu"[mismatched] + "4") for a in (t, s))),
    ),
    "op": (
        "op=max",
        lambda t, s, mismatched: shmem.allreduce(t, s, "max" if mismatched else "sum"),
    ),
    "root": ("root=1", lambda t, s, mismatched: shmem.broadcast(t, s, mismatched)),
    "call": (
        "scan",
        lambda t, s, mismatched: (shmem.scan if mismatched else shmem.allreduce)(t, s),
    ),
}


@pytest.mark.pes(3)
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", MISMATCHES)
def test_mismatched_collectives_raise_on_every_pe_and_write_nothing(kind, large):
    message, call = MISMATCHES[kind]
    count = max(get_tuning().direct, get_tuning().sliced) if large else 4
    target, source = shmem.full(count, -1, "int32"), shmem.ones(count, "int32")
    with pytest.raises(shmem.MismatchError, match=message):
        call(target, source, int(shmem.my_pe() == 2))
    assert (target == -1).all()


@pytest.mark.pes(2)
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("fault", ["disagree", "overflow", "collect"])
def test_alltoallv_counts_exceeding_target_raise_on_both_pes(fault, large):
    pe, count = shmem.my_pe(), get_tuning().direct if large else 2
    memory, source = np.full(3 * count, -1), shmem.ones(2 * count, int)
    target = memory[: 2 * count - pe]
    with pytest.raises(shmem.MismatchError, match="expects" if fault == "disagree" else "is sent"):
        if fault == "collect":
            shmem.collect(target, source, count)
        else:
            expected = [count - pe, count] if fault == "disagree" else None
            shmem.alltoallv(target, source, [count, count], expected)
    assert (memory[target.size :] == -1).all()
    assert pe == 0 or (memory == -1).all()
