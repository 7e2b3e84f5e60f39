"""The executors. Their workers are ranks that the job already has, since none can be spawned."""

import concurrent.futures
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, starmap
from typing import Any, Self

from shmem.mpi4py import MPI
from shmem.mpi4py.futures.workers import Dispatcher, set_comm_workers, start_workers

_WORKER_MAIN = "__worker__"  # the `__name__` of the program on the workers


@dataclass
class _SharedWorkers:
    """The workers under `python -m mpi4py.futures`. A job of one rank has no dispatcher."""

    is_active: bool = False
    dispatcher: Dispatcher | None = None


_shared = _SharedWorkers()


@contextmanager
def share_workers() -> Iterator[bool]:
    """Let all executors of rank 0 use the other ranks, on which the block starts after that."""
    world = MPI.COMM_WORLD
    _shared.dispatcher = dispatcher = start_workers(world, 0) if world.size > 1 else None
    _shared.is_active = True
    try:
        yield world.rank == 0
    finally:
        # After an exception the job fails, so nothing waits for the remaining tasks.
        if dispatcher and isinstance(sys.exception(), SystemExit | None):
            dispatcher.close()


def _prepare_worker(options: dict[str, Any], main_name: str | None, main_path: str | None) -> None:
    """Apply an executor's `options`, and import the root's main module, which defines the tasks."""
    sys.path += [entry for entry in options["path"] if entry not in sys.path]
    os.chdir(options["wdir"])
    os.environ.update(options.get("env") or {})
    sys.argv[:] = options["argv"]
    if _WORKER_MAIN not in sys.modules and (main_name or main_path):
        module: Any = type(sys)(_WORKER_MAIN)
        if main_name and (spec := importlib.util.find_spec(main_name)):
            module.__spec__, module.__package__, main_path = spec, spec.parent, spec.origin
        module.__file__ = main_path
        vars(module).update(options.get("globals") or {})
        sys.modules["__main__"] = sys.modules[_WORKER_MAIN] = module
        with open(module.__file__, "rb") as file:
            exec(compile(file.read(), module.__file__, "exec"), vars(module))
    vars(sys.modules["__main__"]).update(options.get("globals") or {})


def _describe_main(options: dict[str, Any]) -> tuple[dict[str, Any], str | None, str | None]:
    """Return the arguments of `_prepare_worker`."""
    main = sys.modules.setdefault(_WORKER_MAIN, sys.modules["__main__"])
    settings = {
        "path": [*map(os.path.abspath, sys.path[:1]), *(options.get("path") or ())],
        "wdir": options.get("wdir") or os.getcwd(),
        "argv": sys.argv,
    } | {name: options.get(name) for name in ("env", "globals")}
    if not options.get("main", True):
        return settings, None, None
    path = getattr(main, "__file__", None)
    return settings, getattr(main.__spec__, "name", None), path and os.path.abspath(path)


def _apply_chunk(function: Callable[..., Any], chunk: Iterable[Any]) -> list[Any]:
    return list(starmap(function, chunk))


class MPIPoolExecutor(Executor):
    """Runs tasks on all workers. `max_workers` limits only threads, which a lone rank uses."""

    Future = Future

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        if max_workers is not None and int(max_workers) <= 0:
            raise ValueError(f"max_workers must be greater than 0, not {max_workers}")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {initializer!r}")
        self._max_threads, self._options = max_workers and int(max_workers), options
        self._initializer = initializer and partial(
            initializer, *initargs, **options.get("initkwargs", {})
        )
        self._dispatcher = _shared.dispatcher
        self._can_use_threads = _shared.is_active
        self._threads: concurrent.futures.ThreadPoolExecutor | None = None
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self._failure: BaseException | None = None
        self._is_started = self._is_shut_down = False
        self._lock = threading.RLock()

    def _start_threads(self) -> None:
        if not self._can_use_threads:
            raise NotImplementedError(
                f"{type(self).__name__}: shmem's mpi4py interface cannot spawn workers. Run "
                "`shmemrun --mpi4py -n N python -m mpi4py.futures PROGRAM`, or use MPICommExecutor"
            )

        def initialize() -> None:
            set_comm_workers(MPI.COMM_SELF)
            if self._initializer:
                self._initializer()

        self._threads = concurrent.futures.ThreadPoolExecutor(
            self._max_threads or 1, "", initialize
        )

    def _initialize_workers(self, dispatcher: Dispatcher) -> None:
        steps: list[Callable[[], object]] = [self._initializer] if self._initializer else []
        if dispatcher is _shared.dispatcher:
            steps.insert(0, partial(_prepare_worker, *_describe_main(self._options)))
        for step in steps:
            futures = [dispatcher.submit_task((step, (), {}), rank) for rank in dispatcher.workers]
            for future in futures:
                self._failure = self._failure or future.exception()

    def bootup(self, wait: bool = True) -> Self:
        """Start the workers, which the first task does otherwise."""
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("the executor was shut down")
            if not self._is_started:
                if self._dispatcher:
                    self._initialize_workers(self._dispatcher)
                else:
                    self._start_threads()
                self._is_started = True
        return self

    @property
    def num_workers(self) -> int:
        if self._is_shut_down or self.bootup()._failure:
            return 0
        return len(self._dispatcher.workers) if self._dispatcher else self._max_threads or 1

    _max_workers = num_workers  # Dask and others read it, as on the standard executors

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self.bootup()._failure:
                raise BrokenExecutor(
                    f"a worker failed to start: {self._failure!r}"
                ) from self._failure
            if self._dispatcher:
                future = self._dispatcher.submit_task((fn, args, kwargs))
            else:
                assert self._threads
                future = self._threads.submit(fn, *args, **kwargs)
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def map(
        self, fn: Callable[..., Any], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[Any]:
        return self.starmap(fn, zip(*iterables, strict=False), **options)

    def starmap(
        self,
        fn: Callable[..., Any],
        iterable: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        if chunksize < 1:
            raise ValueError(f"chunksize must be at least 1, not {chunksize}")
        apply, chunks = partial(_apply_chunk, fn), batched(iterable, chunksize, strict=False)
        if not unordered:
            results = super().map(apply, chunks, timeout=timeout, buffersize=buffersize)
        elif buffersize is None:
            results = _yield_completed([self.submit(apply, chunk) for chunk in chunks], timeout)
        else:
            raise ValueError("buffersize must be None if the results are unordered")
        return (result for result in chain.from_iterable(results))  # a generator has `close`

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
        pending = self._pending.copy()
        if cancel_futures:
            pending = {future for future in pending if not future.cancel()}
        if self._threads:
            self._threads.shutdown(wait)
        elif wait:
            concurrent.futures.wait(pending)


def _yield_completed(futures: list[Future[Any]], timeout: float | None) -> Iterator[Any]:
    try:
        for future in concurrent.futures.as_completed(futures, timeout):
            yield future.result()
    finally:
        for future in futures:
            future.cancel()


class ThreadPoolExecutor(MPIPoolExecutor):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher, self._can_use_threads = None, True


class ProcessPoolExecutor(MPIPoolExecutor):
    """Would spawn its workers, so any use raises NotImplementedError."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher, self._can_use_threads = None, False


class MPICommExecutor:
    """Gives `root` an executor on the other ranks of `comm`, which get None once it is done."""

    def __init__(self, comm: MPI.Intracomm | None = None, root: int = 0, **options: Any) -> None:
        self._comm = MPI.COMM_WORLD if comm is None else comm
        if not 0 <= root < self._comm.size:
            raise ValueError(f"root must be from 0 to {self._comm.size - 1}, not {root}")
        self._root, self._options = root, options
        self._executor: MPIPoolExecutor | None = None
        self._dispatcher: Dispatcher | None = None

    def __enter__(self) -> MPIPoolExecutor | None:
        if self._executor:
            raise RuntimeError("the MPICommExecutor was already entered")
        executor = MPIPoolExecutor(**self._options)
        executor._can_use_threads = True
        if self._comm.size > 1 and not _shared.is_active:
            executor._dispatcher = self._dispatcher = start_workers(self._comm, self._root)
            if not self._dispatcher:
                return None
        self._executor = executor
        return executor

    def __exit__(self, *exc_info: object) -> bool:
        """On a worker, suppress the exception of a block that did not expect None."""
        executor, self._executor = self._executor, None
        if executor:
            executor.shutdown()
            if self._dispatcher:
                self._dispatcher.close()
        return executor is None
