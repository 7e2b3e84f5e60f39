"""The results of `my_pe` and `n_pes` in a PE's child process, which is not a PE itself."""

import multiprocessing
import os
import signal
import sys
from typing import Any, NoReturn

from shmem.bootstrap.environment import resolve_rank_info
from shmem.system.errors import BootstrapError
from shmem.system.processes import list_ancestors

# "PID PE N_PES". The environment is all that a spawned child has while it imports `__main__`.
_VARIABLE = "SHMEM_PARENT_PE"


def export_rank(pe: int, n_pes: int) -> None:
    os.environ[_VARIABLE] = f"{os.getpid()} {pe} {n_pes}"


def get_inherited_rank() -> tuple[int, int] | None:
    """Return the (pe, n_pes) of the PE that started this process, or None."""
    parent_rank = None
    if text := os.environ.get(_VARIABLE):
        pid, pe, n_pes = map(int, text.split())
        parent_rank = (pe, n_pes) if pid != os.getpid() else None
    is_child = is_importing_main() or multiprocessing.parent_process() is not None
    if not (parent_rank or is_child):
        return None
    try:
        rank_info = resolve_rank_info()
    except BootstrapError:  # the parent has claimed the rank in this environment
        if parent_rank:
            return parent_rank
        raise
    if not is_child:
        return None
    if rank_info.n_pes > 1:  # the parent may not have joined yet, and must remain able to
        return rank_info.pe, rank_info.n_pes
    return parent_rank


def is_child_of_job() -> bool:
    """Return whether this process is a child of a PE that has peers."""
    return get_inherited_rank() not in (None, (0, 1))


def reject_module_level_call() -> NoReturn:
    """Raise in a PE's child that reruns the main module and needs the job.

    A `multiprocessing.Pool` would replace the failed worker forever, so the PE is then terminated.
    """
    previous_hook = sys.excepthook

    def terminate_parent(*arguments: Any) -> None:
        previous_hook(*arguments)
        sys.stderr.flush()
        if (pid := int(os.environ.get(_VARIABLE, "0").split()[0])) in list_ancestors():
            os.kill(pid, signal.SIGTERM)

    if "PoolWorker" in multiprocessing.current_process().name:
        sys.excepthook = terminate_parent
    raise BootstrapError(
        "multiprocessing reruns the main module in this child of a PE, which is not a PE itself. "
        'Move shmem calls other than init, my_pe and n_pes under `if __name__ == "__main__":`'
    )


def is_importing_main() -> bool:
    """Return whether `multiprocessing` is rerunning the parent's main module in this process."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)
