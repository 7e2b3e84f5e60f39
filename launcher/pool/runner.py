"""Running a function on several PEs from Python."""

import math
import pickle
import time
from collections.abc import Callable, Iterable

from shmem.bootstrap import mpi4py_alias
from shmem.launcher.forkserver import eligibility
from shmem.launcher.pool import worker
from shmem.launcher.pool.worker_pool import WorkerPool
from shmem.launcher.rendezvous import check_pe_count, check_timeout, count_usable_cores
from shmem.launcher.sinks import PrintSink
from shmem.system.errors import ShmemError


def run[Result](
    fn: Callable[..., Result],
    n_pes: int,
    args: Iterable[object] = (),
    timeout: float | None = None,
    mpi4py: bool = False,
) -> list[Result]:
    """Call `fn(*args)` on `n_pes` new processes that form one job, and return their results.

    `fn` and `args` are serialized with cloudpickle, so closures, lambdas and functions of a
    script or notebook all work. The first failure is raised here, with its traceback on the PE as
    the cause; a PE that dies gives `PeerError`. After `timeout` seconds, `WaitTimeoutError` shows
    each PE's stack. With `mpi4py`, `import mpi4py` on the PEs gives shmem's. No process outlives
    the call.
    """
    if not callable(fn):
        raise TypeError(f"run(): `fn` must be callable, not {fn!r}")
    check_pe_count(n_pes)
    seconds = math.inf if timeout is None else timeout
    check_timeout(seconds)
    if worker.is_loading_task:
        raise ShmemError(
            "run() was called while a PE imported the function's module, which would recurse"
            " indefinitely; move the call out of that module's top level"
        )
    deadline = time.monotonic() + seconds
    preloaded = [worker.__name__] if eligibility.is_function_eligible(fn) else []
    variables = {mpi4py_alias.VARIABLE: "1"} if mpi4py else {}
    pool, output = WorkerPool(count_usable_cores() // n_pes, variables, preloaded), PrintSink()
    exit_timeout = 0.0
    try:
        result = pool.call(fn, tuple(args), int(n_pes), seconds, output)
        if result.failures:
            raise result.failures[0].error
        exit_timeout = deadline - time.monotonic()  # for exit handlers and files left open
    finally:
        pool.close(output, exit_timeout)
    return [pickle.loads(result.values[pe]) for pe in range(n_pes)]
