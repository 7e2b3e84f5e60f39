"""Timeouts, aborts, failed inits and released storage in the torch backend."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from processes import wait_until

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed.distributed_c10d import _abort_process_group  # noqa: E402
from torch_groups import open_process_group  # noqa: E402

import shmem  # noqa: E402
import shmem.torch  # noqa: E402
from shmem.scheduling import task_queue  # noqa: E402


def assert_new_group_works(directory):
    with open_process_group(directory) as (rank, _):
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor)
        assert tensor.item() == 3


def raise_interrupt(*arguments):
    raise KeyboardInterrupt


def wait_for_file(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.pes(2)
@pytest.mark.parametrize("call", ["all_reduce", "async all_reduce", "recv", "send"])
def test_abort_ends_blocked_call_and_new_init_works(tmp_path, call):
    tensor, started = torch.ones(100_000), threading.Event()

    def block():
        started.set()
        if call.endswith("all_reduce"):
            work = dist.all_reduce(tensor, async_op=call.startswith("async"))
            work.wait()
        getattr(dist, call)(tensor, 1)

    with open_process_group(tmp_path) as (rank, _):
        dist.recv(tensor[:1], 0) if rank else dist.send(tensor[:1], 1)  # loads the message code
        if rank == 0:
            with ThreadPoolExecutor(1) as pool:
                blocked = pool.submit(block)
                started.wait()
                time.sleep(0.3)
                _abort_process_group()
                with pytest.raises(shmem.ShmemError, match=r"aborted|finali"):
                    blocked.result(30)
            (tmp_path / "aborted").touch()
        else:
            wait_for_file(tmp_path / "aborted")
    assert_new_group_works(tmp_path)


@pytest.mark.pes(2)
def test_abort_of_idle_subgroup_leaves_other_groups_usable(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        _abort_process_group(dist.new_group())
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor)
        assert tensor.item() == 3


@pytest.mark.pes(2)
def test_init_after_one_rank_timed_out_works(tmp_path):
    if os.environ["SHMEM_PE"] == "0":
        with pytest.raises(shmem.BootstrapError, match="PE 1"), open_process_group(tmp_path, 0.2):
            pass
        (tmp_path / "failed").touch()
    wait_for_file(tmp_path / "failed")
    assert_new_group_works(tmp_path)


@pytest.mark.pes(2)
@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "new_group"])
def test_timeout_of_one_call_expires(tmp_path, call):
    timeout = timedelta(seconds=0.2)
    with open_process_group(tmp_path) as (rank, _):
        group, tensor = dist.group.WORLD, torch.ones(1)
        if rank == 0:
            with pytest.raises(shmem.WaitTimeoutError, match=r"0\.2 s"):
                if call == "all_reduce":
                    group.allreduce(tensor, timeout=timeout).wait()
                elif call == "broadcast":
                    group.broadcast(tensor, 1, timeout=timeout).wait()
                else:
                    dist.new_group(timeout=timeout)
            (tmp_path / "expired").touch()
        wait_for_file(tmp_path / "expired")
    assert_new_group_works(tmp_path)


@pytest.mark.pes(2)
def test_released_storage_is_rejected(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        for size in (0, 64):
            whole = torch.ones(1 << 22)
            views = whole, whole[1 << 21 :], whole[::2], torch.nn.Parameter(whole)
            whole.untyped_storage().resize_(size)
            for view in views:
                for call in (dist.all_reduce, lambda tensor: dist.isend(tensor, 1 - rank)):
                    with pytest.raises(ValueError, match="released or resized"):
                        call(view)
        dist.barrier()


@pytest.mark.pes(2)
def test_storage_released_before_queued_call_starts_is_rejected(tmp_path):
    with open_process_group(tmp_path) as (rank, _):
        tensor = torch.ones(1 << 22)
        if rank:
            wait_for_file(tmp_path / "released")
        dist.barrier(async_op=True)
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            tensor.untyped_storage().resize_(0)
            (tmp_path / "released").touch()
        with pytest.raises((ValueError, shmem.PeerError), match="released or resized"):
            work.wait()


@pytest.mark.pes(2)
def test_freed_heap_tensor_is_rejected(tmp_path):
    with open_process_group(tmp_path):
        freed = shmem.torch.zeros(1000)
        shmem.torch.free(freed)
        replacement = shmem.torch.zeros(1000)
        for call in (dist.all_reduce, shmem.torch.free):
            with pytest.raises(ValueError, match="freed"):
                call(freed[10:])
        replacement += 1
        dist.all_reduce(replacement)
        assert replacement.tolist() == [2] * 1000


@pytest.mark.pes(2)
@pytest.mark.parametrize("shut_down", [_abort_process_group, dist.destroy_process_group])
def test_shutdown_in_signal_handler_ends_wait_for_async_call(tmp_path, monkeypatch, shut_down):
    monkeypatch.setattr(task_queue, "OFFLOAD_DELAY_SECONDS", 600)  # `wait` runs the call inline
    tensor = torch.ones(1)
    with open_process_group(tmp_path) as (rank, _):
        dist.all_reduce(tensor)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            previous_handler = signal.signal(signal.SIGALRM, lambda *_: shut_down())
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                with pytest.raises(shmem.ShmemError, match=r"interrupted|aborted|finali"):
                    work.wait()
            finally:
                signal.signal(signal.SIGALRM, previous_handler)
            assert not dist.is_initialized()
            (tmp_path / "aborted").touch()
        wait_for_file(tmp_path / "aborted")
    assert_new_group_works(tmp_path)


@pytest.mark.pes(2)
def test_callback_on_background_thread_can_destroy_its_group(tmp_path):
    thread_names = []

    def destroy_group(_):
        dist.destroy_process_group(group)
        thread_names.append(threading.current_thread().name)

    with open_process_group(tmp_path) as (rank, _):
        group = dist.new_group()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            work.get_future().then(destroy_group)
            (tmp_path / "registered").touch()
            wait_until(lambda: thread_names == ["shmem-torch"])
        else:
            wait_for_file(tmp_path / "registered")
            dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()


@pytest.mark.pes(1)
def test_interrupt_after_async_call_has_run_leaves_group_usable(tmp_path, monkeypatch):
    monkeypatch.setattr(task_queue, "OFFLOAD_DELAY_SECONDS", 600)  # `wait` runs the call inline
    tensor = torch.ones(1)
    with open_process_group(tmp_path):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(torch.futures.Future, "set_result", raise_interrupt)
            dist.all_reduce(tensor, async_op=True).wait()
        assert dist.all_reduce(tensor, async_op=True).wait()
