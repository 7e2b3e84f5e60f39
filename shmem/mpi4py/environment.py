"""MPI's initialization, and its queries about the library and the host."""

import operator
import os
import threading
import time
from weakref import WeakKeyDictionary, WeakSet

from shmem.api.lifecycle import finalize
from shmem.job import lifecycle
from shmem.job.job import Job, get_active_job
from shmem.mpi4py import comm_base, rc
from shmem.mpi4py.comm import COMM_SELF, COMM_WORLD
from shmem.mpi4py.constants import SUBVERSION, THREAD_MULTIPLE, VERSION
from shmem.mpi4py.errors import ERR_ARG, ERR_OTHER, MPIException
from shmem.system.version import __version__

__all__ = [
    "Finalize", "Get_library_version", "Get_processor_name", "Get_version", "Init", "Init_thread",
    "Is_finalized", "Is_initialized", "Is_thread_main", "Pcontrol", "Query_thread", "Wtick",
    "Wtime", "get_vendor",
]  # fmt: skip


_init_threads: WeakKeyDictionary[Job, threading.Thread] = WeakKeyDictionary()
_finalized_jobs: WeakSet[Job] = WeakSet()  # those that native calls keep running


def Init() -> None:
    if Is_finalized():
        raise MPIException(ERR_OTHER, "Init: MPI was finalized")
    COMM_WORLD.Get_rank()
    if job := get_active_job():
        _init_threads.setdefault(job, threading.current_thread())


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    Init()
    return THREAD_MULTIPLE


def Finalize() -> None:
    """Leave the job, unless the program had started it with a native call."""
    COMM_WORLD.Get_rank()  # the other ranks may wait for this one to join
    COMM_SELF._delete_attributes()
    for comm in (COMM_SELF, COMM_WORLD):
        comm._state.close_extensions()
    if job := get_active_job():
        _finalized_jobs.add(job)
        if comm_base.is_started_here(job):
            finalize()


def Is_initialized() -> bool:
    """Unless `rc.initialize` is off, MPI counts as initialized: its first call starts the job."""
    return bool(get_active_job() in _init_threads or Is_finalized() or rc._get_option("initialize"))


def Is_finalized() -> bool:
    return job in _finalized_jobs if (job := get_active_job()) else lifecycle.has_finalized()


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    init_thread = (job := get_active_job()) and _init_threads.get(job)
    return threading.current_thread() is (init_thread or threading.main_thread())


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    return f"shmem {__version__}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "shmem", tuple(map(int, __version__.split(".")[:3]))


def Get_processor_name() -> str:
    return os.uname().nodename


Wtime = time.perf_counter


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    if not 0 <= operator.index(level) <= 2:
        raise MPIException(ERR_ARG, f"Pcontrol: level must be from 0 to 2, not {level}")
