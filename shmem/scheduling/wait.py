"""Waits that Python starts. They run in the executor, for its backoff and deadlock detection."""

from shmem.jit.library import get_core
from shmem.job.job import Job, JobLocal
from shmem.program.builder import ProgramBuilder
from shmem.program.executable import Executable, WaitInfo
from shmem.scheduling.operation import LoweringContext

_MAX_ARGUMENTS = 8
# Threads and signal handlers may wait at the same time, each with a program of its own.
_free_programs = JobLocal(lambda job: list[tuple[Executable, WaitInfo]]())


def wait_for(
    job: Job,
    call: str,
    needs: list[int] | None,
    condition: int,
    *arguments: int,
    timeout: float | None = None,
) -> None:
    """Poll the compiled function `condition` until it returns a nonzero value.

    `needs` lists the PEs that must act for that: empty if another thread of this PE must, None if
    any PE can. That thread must ring this PE's doorbell, or else the wait may last 50 ms longer.
    """
    free_list = _free_programs.get(job)
    try:
        program, wait_info = free_list.pop()
    except IndexError:
        wait_info = WaitInfo(call, needs)
        lowering = LoweringContext(job, ProgramBuilder(1 + _MAX_ARGUMENTS))
        lowering.builder.wait(wait_info, *lowering.builder.inputs)
        program = lowering.finish()
    wait_info.call, wait_info.needs, wait_info.timeout = call, needs, timeout
    program.run(condition, *arguments)
    free_list.append((program, wait_info))


def wait_for_count(job: Job, call: str, needs: list[int] | None, address: int, value: int) -> None:
    """Wait until the word at `address` is at least `value`."""
    if get_core().load(address) < value:
        wait_for(job, call, needs, get_core().has_reached, address, value)


def advance_counter(job: Job, address: int, amount: int = 1, pe: int | None = None) -> None:
    """Add `amount` to the counter at `address`, and wake `pe`; by default this PE."""
    get_core().signal(address, amount, job.doorbell(job.pe if pe is None else pe))
