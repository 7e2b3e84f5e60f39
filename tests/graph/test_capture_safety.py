"""A capture rejects what would replay wrongly, and later changes do not affect a graph."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import shmem
from shmem import kernels

pytestmark = pytest.mark.pes(2)


@pytest.mark.parametrize("make", [np.zeros, shmem.zeros])
@pytest.mark.parametrize("alias", ["operand", "base", "slice", "earlier", "frombuffer", "dlpack"])
@pytest.mark.parametrize("is_busy", [False, True])
def test_capture_write_of_equal_values_raises(make, alias, is_busy):
    base, stream, release = make(8), shmem.Stream(), threading.Event()
    total = base[:4]
    holder = SimpleNamespace(
        views={
            "earlier": base[2:6],
            "frombuffer": np.frombuffer(base.data),
            "dlpack": np.from_dlpack(base),
        }
    )
    if is_busy:
        shmem.host_call(release.wait, 60, stream=stream)
        if make is shmem.zeros:
            shmem.put(total, np.zeros(4), 1 - shmem.my_pe())
    with pytest.raises(shmem.CaptureError, match="not recorded"), shmem.capture():
        shmem.allreduce(total, np.ones(4))
        {"operand": total, "base": base, "slice": base[1:], **holder.views}[alias][...] = 0
    release.set()
    assert all(array.flags.writeable for array in (base, total, *holder.views.values()))


def test_capture_view_made_before_the_first_use_is_protected():
    total = np.zeros(4)
    with pytest.raises(shmem.CaptureError, match="not recorded"), shmem.capture():
        head = total[:2]
        shmem.allreduce(total, np.ones(4))
        head /= 2


def test_capture_views_of_protected_arrays_are_targets_and_regain_their_flag():
    rows, identity = np.zeros((3, 2, 2)), np.eye(2)
    unrelated, read_only = np.zeros(2), rows.view()
    read_only.flags.writeable = False
    with shmem.capture() as graph:
        shmem.allreduce(rows[0], identity)
        kernels.add(rows[0], 1.0, out=rows[1])
        kernels.matmul_allreduce(rows[1], identity, out=rows[2])
        last = rows[2, 1]
        unrelated += 1
        with pytest.raises(ValueError, match="target is read-only"):
            shmem.copy(read_only, rows)
    graph.replay()
    assert rows[2].tolist() == [[6, 2], [2, 6]]
    assert rows.flags.writeable and last.flags.writeable and not read_only.flags.writeable


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("written", [slice(0), slice(3), slice(None, None, 2)])
@pytest.mark.parametrize("read", [slice(None), slice(1, None, 2)])
def test_capture_temporary_read_before_written_raises(optimize, written, read):
    with pytest.raises(shmem.CaptureError, match="before any"), shmem.capture(optimize) as graph:
        temporary = graph.temporary(4)
        shmem.copy(temporary[written], np.ones(4)[written])
        shmem.allreduce(np.zeros(4)[read], temporary[read])


def test_capture_temporary_filled_by_partial_writers_replays():
    rank, result = shmem.my_pe(), np.zeros(4)
    with shmem.capture() as graph:
        temporary = graph.temporary(4)
        if rank == 0:
            shmem.copy(temporary[::2], np.full(2, 5.0))
        shmem.broadcast(temporary[::2], None, 0)
        shmem.sendrecv(temporary[1::2], np.full(2, float(rank)), 1 - rank, 1 - rank)
        shmem.copy(result, temporary)
    graph.replay()
    assert result.tolist() == [5, 1 - rank] * 2


@pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")
@pytest.mark.parametrize("runner", ["graph", "stream", "queue"])
def test_deferred_call_dtype_and_shape_assignment_has_no_effect(runner):
    source, result = np.ones((2, 512)), np.zeros((2, 512), order="F")
    values, release = result.view(), threading.Event()
    with shmem.Stream() as stream, shmem.CommQueue() as queue:
        if runner == "queue":
            handle = queue.allreduce(result, source, source.size)
        elif runner == "stream":
            shmem.host_call(release.wait, 60, stream=stream)
            kernels.add(source, source, out=result, stream=stream)
        else:
            with shmem.capture() as graph:
                kernels.add(source, source, out=result)
            with pytest.raises(ValueError, match="cannot resize"):
                source.resize(1 << 20, refcheck=False)
        source.dtype, result.dtype = np.uint8, np.int64
        source.shape = (-1,)
        release.set()
        if runner == "graph":
            graph.replay()
        elif runner == "queue":
            handle.commit()
            handle.wait()
    assert (values == 2).all()
