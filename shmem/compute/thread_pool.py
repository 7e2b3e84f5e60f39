"""Running a kernel's blocks, alone or with a pool of threads. See `native.thread_pool`."""

import ctypes
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache

from shmem.abi.kernels import PoolState
from shmem.jit.library import Library
from shmem.job.job import Job, JobLocal
from shmem.job.lifecycle import on_finalize
from shmem.system.interrupts import defer_signals
from shmem.system.thread_states import mark_idle_thread


class _BlockLibrary(Library):
    run_blocks: int
    run_loop_nest: int
    run_pool_worker: int
    stop_pool: int
    call: Callable[[int, int], BaseException | None]


@cache
def get_block_library() -> _BlockLibrary:
    return _BlockLibrary("thread_pool", ["thread_pool", "nd_loop"])


def call_native(function: int, arguments: Sequence[int]) -> None:
    """Call `function` as a CALL instruction does, without a program."""
    packed = array("q", arguments)
    if (error := get_block_library().call(function, packed.buffer_info()[0])) is not None:
        raise error


class _ThreadPool:
    """Workers for whichever thread acquires the pool. It waits only for those that have joined."""

    @defer_signals()  # `shut_down` must know each thread that was started
    def __init__(self, job: Job) -> None:
        self._state = PoolState()
        self.address = ctypes.addressof(self._state)
        self._threads: list[threading.Thread] = []
        _pools.append(self)
        for _ in range(job.own_cores - 1):
            thread = threading.Thread(target=self._run_worker, name="shmem-blocks", daemon=True)
            # It works only while the thread that it helps is running too.
            mark_idle_thread(thread)
            thread.start()
            self._threads.append(thread)

    def _run_worker(self) -> None:
        call_native(get_block_library().run_pool_worker, [self.address])

    def shut_down(self) -> None:
        call_native(get_block_library().stop_pool, [self.address])
        for thread in self._threads:
            thread.join()


def _shut_down_pools() -> None:
    while _pools:
        _pools.pop().shut_down()


_job_pool = JobLocal(_ThreadPool)
_pools: list[_ThreadPool] = []
on_finalize.append(_shut_down_pools)


def get_pool_address(job: Job) -> int:
    """Return the address of `job`'s pool, or 0 if this PE has only one core."""
    if job.own_cores == 1:
        return 0
    get_block_library()  # here, so that the threads have nothing to load
    return _job_pool.get(job).address
