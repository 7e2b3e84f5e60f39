"""Ctrl-C, in a long wait and at every point of a call where Python could deliver it."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import zmq.sugar

import shmem
from shmem.abi.state import process
from shmem.collectives import operations
from shmem.job import job, lifecycle, status, wait_monitor
from shmem.job.job import get_active_job
from shmem.memory import allocator, heap
from shmem.persistent import queue as queue_module
from shmem.scheduling import ordering, stream_queue, task_queue


@contextlib.contextmanager
def interrupt_at(index, *modules):
    """Send SIGINT at event `index`, counting calls and returns from C in `modules`.

    A package includes its submodules. Yield a list that is non-empty once the signal is sent.
    """
    events, sent = itertools.count(), []
    prefixes = tuple(f"{module.__name__}." for module in modules)

    def count_event(frame, event, _):
        is_selected = f"{frame.f_globals.get('__name__')}.".startswith(prefixes)
        if event in ("call", "c_return") and is_selected and next(events) == index:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(count_event)
        try:
            yield sent
        finally:
            sys.setprofile(None)
    signal.signal(signal.SIGINT, previous)


def allocate(stream):
    shmem.zeros(100)


def reduce_eagerly(stream):
    """Take the slow path: a strided target longer than the source is not eligible."""
    shmem.allreduce(np.empty(10)[::2], np.ones(4))


def reduce_on_stream(stream):
    shmem.allreduce(np.empty(8)[::2], np.ones(4), stream=stream)


def offload_to_stream(stream):
    shmem.allreduce(np.empty(50_000), np.ones(50_000), stream=stream)


def call_host_on_stream(stream):
    shmem.host_call(int, stream=stream)


@pytest.mark.pes(1)
@pytest.mark.parametrize(
    "call", [allocate, reduce_eagerly, reduce_on_stream, offload_to_stream, call_host_on_stream]
)
def test_call_interrupted_fails_job_or_leaves_it_consistent(call):
    for count in itertools.count():
        shmem.init(heap_size="1M")
        stream = shmem.Stream()
        call(stream)
        with interrupt_at(count, ordering, stream_queue, task_queue, heap, allocator) as sent:
            call(stream)
        with contextlib.suppress(shmem.PeerError):
            shmem.barrier_all(stream)
            stream.synchronize()
            shmem.free(shmem.zeros(1))
        shmem.finalize()
        if not sent:
            break
    assert count > 5


@pytest.mark.pes(1)
@pytest.mark.parametrize("call", ["init", "finalize"])
def test_init_or_finalize_interrupted_leaves_no_job_or_thread(call):
    for count in itertools.count():
        if call == "finalize":
            shmem.init()
            shmem.barrier_all(shmem.Stream())
        with interrupt_at(
            count, lifecycle, job, status, wait_monitor, stream_queue, task_queue
        ) as sent:
            getattr(shmem, call)()
        shmem.finalize()
        assert (get_active_job(), process.fast_path_blockers) == (None, 1)
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(5)
            assert not thread.is_alive()
        if not sent:
            break
    assert count > 5


@pytest.mark.pes(1, timeout=60)
def test_bootstrap_interrupted_in_zeromq_leaves_no_job(monkeypatch):
    monkeypatch.delenv("SHMEM_LAUNCHER_HOLDS_ADDRESS")
    shmem.init(0, 1)
    shmem.finalize()
    address = shmem.get_unique_id()
    for count in range(0, 60, 3):
        with interrupt_at(count, zmq.sugar.context, zmq.sugar.socket) as sent:
            shmem.init(1, 2, address, timeout=20)
        assert sent and get_active_job() is None


@pytest.mark.pes(2)
def test_allocation_interrupted_fails_job():
    shmem.init()
    module = heap if shmem.my_pe() else allocator
    with interrupt_at(0, module), contextlib.suppress(shmem.PeerError):
        shmem.zeros(100)
    with pytest.raises(shmem.PeerError, match="KeyboardInterrupt"):
        shmem.zeros(100)


@pytest.mark.pes(2)
def test_barrier_interrupted_raises_and_fails_peers():
    shmem.barrier_all()
    if shmem.my_pe() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            shmem.barrier_all()
        timer.join()
    with pytest.raises(shmem.PeerError, match="PE 0 failed with KeyboardInterrupt"):
        while True:
            shmem.TEAM_WORLD.n_pes()
            time.sleep(0.01)


@pytest.mark.pes(2)
def test_allreduce_with_source_overwritten_by_interrupted_peer_raises(monkeypatch):
    """PE 1 pauses while reading PE 0's source in place; this dtype reduces in Python."""
    source, target = (shmem.ones(4096, ">f8") for _ in range(2))
    peer_source, reducer = shmem.ptr(source, 0), operations.get_reducer

    def reduce_slowly(*arguments):
        if peer_source[0] == 1:
            time.sleep(0.3)
            os.kill(pids[0], signal.SIGINT)
        while peer_source[0] == 1:
            time.sleep(0.01)
        reducer(source.dtype, "sum")(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    pids = shmem.allgather_object(os.getpid())
    if shmem.my_pe() == 0:
        with pytest.raises(KeyboardInterrupt):
            shmem.allreduce(target, source)
        source[:] = 100
    else:
        monkeypatch.setattr(operations, "get_reducer", lambda *_: reduce_slowly)
        with pytest.raises(shmem.PeerError, match="KeyboardInterrupt"):
            shmem.allreduce(target, source)


@pytest.mark.pes(1)
def test_strided_copy_on_fast_path_propagates_interrupt():
    target, source = np.zeros(8)[::2], np.ones(4)
    shmem.copy(target, source)
    for count in itertools.count():
        returned = False
        with interrupt_at(count, shmem) as sent:
            shmem.copy(target, source)
            returned = True
        assert returned != bool(sent)
        if returned:
            break
    assert count > 0


@pytest.mark.pes(1)
def test_replay_interrupted_leaves_graph_usable_on_stream():
    stream = shmem.Stream()
    with shmem.capture() as graph:
        shmem.allreduce(np.zeros(1), np.ones(1))
    graph.replay()
    for count in range(3):
        with interrupt_at(count, inspect.getmodule(shmem.Graph)) as sent:
            graph.replay()
        assert sent
        graph.replay(2, stream)
        stream.synchronize()


@pytest.mark.pes(1)
def test_commit_interrupted_fails_job_or_blocks_no_later_handle():
    for count in itertools.count():
        shmem.init(heap_size="1M")
        with contextlib.suppress(shmem.PeerError), shmem.CommQueue() as queue:
            first = queue.allreduce(np.zeros(1), np.ones(1), 1)
            second = queue.allreduce(np.zeros(1), np.ones(1), 1, commit=True)
            queue.batch_write([], commit=True)  # so that the commit wakes the queue's thread
            with interrupt_at(count, queue_module, task_queue) as sent:
                first.commit()
            with contextlib.suppress(ValueError):  # the interrupted commit took effect
                first.commit()
            assert second.query() == 1
        with contextlib.suppress(shmem.PeerError):
            shmem.finalize()
        if not sent:
            break
    assert count > 1  # the only Python in a commit is the wakeup
