"""One PE of a timing job. It runs in the environment of the library that it times."""

import ctypes
import faulthandler
import json
import os
import platform
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from time import perf_counter

import numpy as np

from shmem.bench.timing import Case, Group, time_calls

from .measurement import NO_CMA, READ, ROTATE, Measurement

HANG_TIMEOUT_SECONDS = 60  # in addition to a case's measurement time
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_CMA_SYSCALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}


def refuse_cma() -> None:
    """Make process_vm_readv and process_vm_writev fail with EPERM in this process, as Yama does."""
    load_number, jump_if_equal, return_action = 0x20, 0x15, 0x06
    allow, fail_with_eperm = 0x7FFF0000, 0x50001
    readv, writev = _CMA_SYSCALLS[platform.machine()]
    instructions = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, readv),
        (jump_if_equal, 1, 0, writev),
        (return_action, 0, 0, allow),
        (return_action, 0, 0, fail_with_eperm),
    ]
    code = np.array(instructions, "u2,u1,u1,u4")
    program, libc = np.array([len(code), code.ctypes.data]), ctypes.CDLL(None, use_errno=True)
    for arguments in (
        (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
        (_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program.ctypes.data),
    ):
        if libc.prctl(*map(ctypes.c_long, arguments)):
            raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


def time_for_duration(group: Group, case: Case, seconds: float, batches: int = 3) -> float:
    """Return the median of several `time_calls` that together last about `seconds`."""
    time_calls(group, case, 1)  # compiles, and touches every page
    batch_seconds = seconds / batches
    calls = 1
    while True:
        start = perf_counter()
        time_calls(group, case, calls)
        elapsed = group.reduce_max(perf_counter() - start)
        if elapsed >= batch_seconds / 4 and (calls > 1 or elapsed > seconds):
            break
        calls *= 2 if elapsed >= batch_seconds / 8 else 4
    if elapsed > seconds * calls:  # one call outlasts the budget, and the rounds give the median
        return time_calls(group, case, 1)
    calls = max(1, round(calls * batch_seconds / elapsed))
    return statistics.median(time_calls(group, case, calls) for _ in range(batches))


def add_read(case: Case) -> Case:
    """Return a case whose call is followed by a read of the whole target."""
    call, args, read_target = case.call, case.args, case.read_target
    assert read_target is not None

    def call_and_read() -> None:
        call(*args)
        read_target()

    return replace(case, call=call_and_read, args=())


def main(job_file: Path, results_file: Path) -> None:
    """Run the job. PE 0 creates `results_file` after initialization, and adds a line per case.

    The measurements of one case differ only in whether they read the target, and share its arrays.
    """
    job = json.loads(job_file.read_text())
    # These come first, since the library may examine both during initialization.
    if cpus := job["cpus"]:
        os.sched_setaffinity(0, [cpus[int(os.environ[job["pe_variable"]]) % len(cpus)]])
    if job["mode"] == NO_CMA:
        refuse_cma()
    backends = {
        library: import_module(f"benchmarks.backends.{name}_backend").Backend()
        for library, name in job["backends"].items()
    }
    backend = next(iter(backends.values()))

    def append_results(text: str) -> None:
        if backend.pe == 0:
            with results_file.open("a") as file:
                file.write(text)
        backend.barrier()  # so that the next case cannot fail before this one is saved

    append_results("")
    for fields in job["cases"]:
        faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS + job["seconds"], exit=True)
        measurements = list(map(Measurement._make, fields))
        backend = backends[measurements[0].library]
        cleanup = ExitStack()  # not closed after an error, since its steps are collective
        case = getattr(backend, f"make_{measurements[0].workload}_case")(measurements[0], cleanup)
        if measurements[0].variant == ROTATE:  # a library may build a plan for each root
            time_calls(backend, case, 2 * backend.n_pes)
        times = [
            time_for_duration(
                backend, add_read(case) if m.variant == READ else case, job["seconds"]
            )
            for m in measurements
        ]
        if backend.reduce_max(case.count_errors()):
            sys.exit("wrong result")
        cleanup.close()
        del case  # its arrays may be large
        append_results(f"{times}\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
