"""The thread and wakeup logic that streams, queues, torch's calls and messages share."""

import threading

import numpy as np
import pytest
from processes import wait_until

import shmem
from shmem.job.lifecycle import get_current_job
from shmem.scheduling import pending, task_queue
from shmem.scheduling.pending import has_pending_work
from shmem.system.thread_states import get_busy_runtime_threads

pytestmark = pytest.mark.pes(1, timeout=60)


class CallQueue(task_queue.TaskQueue):
    def __init__(self):
        super().__init__(get_current_job(), "test")
        self.start()

    def submit(self, function, is_urgent):
        self.tasks.append(function)
        self.wake(is_urgent)

    def _run_pending(self):
        while self.tasks:
            self.tasks[0]()
            self.tasks.popleft()


def test_wake_not_urgent_runs_task_without_waiter():
    queue, has_run = CallQueue(), threading.Event()
    queue.submit(has_run.set, is_urgent=False)
    assert has_run.wait(30)
    wait_until(lambda: not get_busy_runtime_threads())
    queue.shut_down()


def test_wake_urgent_ends_offload_delay(monkeypatch):
    monkeypatch.setattr(task_queue, "OFFLOAD_DELAY_SECONDS", 600)
    queue, has_run = CallQueue(), threading.Event()
    queue.submit(has_run.set, is_urgent=False)
    assert not has_run.wait(0.05) and get_busy_runtime_threads()
    queue.wake(is_urgent=True)
    assert has_run.wait(30)
    queue.shut_down()


def test_shut_down_runs_task_submitted_by_task(monkeypatch):
    monkeypatch.setattr(task_queue, "OFFLOAD_DELAY_SECONDS", 600)
    queue, has_run = CallQueue(), threading.Event()
    queue.submit(lambda: queue.submit(has_run.set, is_urgent=False), is_urgent=False)
    queue.shut_down()
    assert has_run.is_set() and queue not in queue.job.background


def test_comm_queue_offload_restores_fast_paths():
    target = np.zeros(100_000)
    with shmem.CommQueue() as queue:
        handle = queue.allreduce(target, np.ones(target.size), target.size)
        assert has_pending_work()
        handle.commit()
        handle.wait()
        wait_until(lambda: not has_pending_work())
    assert (target == 1).all()


def test_shut_down_returns_if_stopped_thread_exits_after_busy_check():
    class ExitingQueue(CallQueue):
        @property
        def is_busy(self):
            has_tasks = bool(self.tasks)
            may_finish.set()
            self._thread.join()
            return has_tasks

    queue, may_finish = ExitingQueue(), threading.Event()
    queue.submit(may_finish.wait, is_urgent=True)
    queue.stop()  # as when a stream with pending tasks is collected
    queue.shut_down()
    assert not queue.tasks and not queue.job.has_failed


def test_pending_work_shut_down_is_reentrant(monkeypatch):
    work, calls = pending.PendingWork(get_current_job()), []

    def reenter_once():  # as a signal handler that calls `finalize`
        calls.append(None)
        if len(calls) == 1:
            work.shut_down()

    with monkeypatch.context() as patch:
        patch.setattr(pending, "_clear_task_count", reenter_once)
        work.shut_down()
    assert len(calls) == 2
