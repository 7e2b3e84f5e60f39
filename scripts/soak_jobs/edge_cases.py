"""Soak steps that are valid programs, but depend on ordering, aliasing or buffering rules."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

import shmem
from shmem.abi.p2p import MAX_EAGER_BYTES, MAX_UNEXPECTED_BYTES
from soak_jobs.steps import Step, WrongResultError, assert_equal


def delay_stream(step: Step, stream: shmem.Stream) -> None:
    shmem.host_call(time.sleep, step.local_rng.choice((0, 0.002, 0.01)), stream=stream)


def read_pending_stream_target(step: Step) -> None:
    total, source = step.make_operands()
    with shmem.Stream() as stream:
        delay_stream(step, stream)
        shmem.allreduce(total, source, stream=stream)
        assert_equal(shmem.kernels.add(total, total), 2 * step.stack_inputs().sum(0))


def send_behind_stream(step: Step) -> None:
    targets = np.full((2, 1), -1)
    with shmem.Stream() as stream:
        delay_stream(step, stream)
        shmem.send(np.array([step.offset]), step.right, stream=stream)
        shmem.send(np.array([step.offset + 1]), step.right)
        for target in targets:
            shmem.recv(target, step.left)
    assert_equal(targets, [step.offset, step.offset + 1])


def reduce_on_many_streams(step: Step) -> None:
    values = np.arange(step.shared_rng.choice((3, 50))).reshape(-1, 1)
    totals = values + step.pe
    with ExitStack() as streams:
        for total in totals:
            shmem.allreduce(total, total, "max", stream=streams.enter_context(shmem.Stream()))
        shmem.barrier_all()
    assert_equal(totals, values + step.n_pes - 1)


def transfer_padded_dtype(step: Step) -> None:
    dtype = np.dtype([("x", step.dtype), ("gap", "i2"), ("y", step.dtype)])
    source_records = np.zeros(step.size, dtype)
    records = step.copy_to_heap(source_records)
    target, source = records[["x", "y"]], source_records[["x", "y"]]
    source["x"] = source["y"] = step.make_input(step.pe)
    transfers = [
        (step.pe, lambda: shmem.copy(target, source)),
        (0, lambda: shmem.broadcast(target, source, 0)),
        (step.left, lambda: shmem.put(target, source, step.right)),
        (step.left, lambda: shmem.sendrecv(target, source, step.right, step.left)),
    ]
    for sender, transfer in step.shared_rng.choices(transfers, k=4):
        records[:] = -1
        shmem.barrier_all()
        transfer()
        shmem.barrier_all()
        assert_equal([records["x"], records["y"]], [step.make_input(sender)] * 2)
        assert_equal(records["gap"], step.make_poison())


def use_alias_of_freed_array(step: Step) -> None:
    array = shmem.zeros(step.size + 1, step.dtype)
    aliases = (
        array[:],
        np.frombuffer(memoryview(array), step.dtype),
        np.lib.stride_tricks.as_strided(array),
        np.from_dlpack(array),
    )
    shmem.free(array)
    zeros = np.zeros(step.size + 1, step.dtype)
    next_array = step.copy_to_heap(zeros)
    try:
        shmem.allreduce(step.shared_rng.choice(aliases), zeros + 1)
    except ValueError:
        assert_equal(next_array, zeros)
    else:
        raise WrongResultError("allreduce accepted an alias of a freed array as its target")


def receive_in_reverse_order(step: Step) -> None:
    """One PE sends, sometimes more than fits in the receiver's unexpected queue."""
    message_count = step.shared_rng.choice(
        (10, 300, 300, 5 * MAX_UNEXPECTED_BYTES // MAX_EAGER_BYTES // 2)
    )
    sender, length = step.shared_rng.randrange(step.n_pes), MAX_EAGER_BYTES // 8
    values, target = np.arange(message_count + length), np.empty(length, int)
    tags = range(message_count)
    requests = [
        shmem.isend(values[tag:][:length], step.right, tag) for tag in tags if step.pe == sender
    ]
    if step.left == sender:
        for tag in reversed(tags):
            shmem.recv(target, sender, tag)
            assert_equal(target, values[tag:][:length])
    for request in requests:
        request.wait()


def nest_init_and_finalize(step: Step) -> None:
    values = step.copy_to_heap(step.make_input(step.pe))
    if step.local_rng.random() < 0.7:
        shmem.init()
        shmem.finalize()
    shmem.allreduce(values, values)
    assert_equal(values, step.stack_inputs().sum(0))


STEP_TYPES: tuple[Callable[[Step], None], ...] = (
    *(read_pending_stream_target, send_behind_stream, reduce_on_many_streams),
    *(transfer_padded_dtype, use_alias_of_freed_array, receive_in_reverse_order),
    nest_init_and_finalize,
)
