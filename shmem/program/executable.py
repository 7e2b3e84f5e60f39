"""An executable program, and the Python handlers for the statuses that the executor returns."""

import ctypes
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shmem.abi.executor import Backoff, ExecutionContext, Status
from shmem.abi.layout import PeState
from shmem.abi.state import process
from shmem.jit.library import get_core
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.wait_monitor import PendingWait
from shmem.system import linux
from shmem.system.errors import MismatchError, WaitTimeoutError


@dataclass
class WaitInfo:
    """How to report a WAIT instruction that takes long."""

    call: str
    needs: list[int] | None  # see PendingWait
    timeout: float | None = None


@dataclass
class EncodedProgram:
    words: array
    registers: array
    max_operands: int
    # The objects that HOST and WAIT instructions index, and the owners of referenced memory.
    objects: list


class Executable:
    """A program with its execution context. One thread at a time may run it."""

    def __init__(self, job: Job, code: EncodedProgram, comms: Sequence[Communicator] = ()) -> None:
        self.job = job
        self.code = code
        self.comms = comms
        self._arguments = array("q", bytes(8 * code.max_operands))
        self._backoff = Backoff()
        self._context = ExecutionContext(
            code=code.words.buffer_info()[0],
            registers=code.registers.buffer_info()[0],
            arguments=self._arguments.buffer_info()[0],
            backoff=ctypes.addressof(self._backoff),
            owner=id(self),
        )
        self.context_address = ctypes.addressof(self._context)
        self._run = get_core().run
        self._wait: PendingWait | None = None
        self.negotiation: Executable | None = None  # see collectives.fortran_order

    def run(self, *inputs: int) -> None:
        self._run(self.context_address, *inputs)

    def resume(self) -> None:
        """Finish a run that a fast path has started."""
        get_core().resume(self.context_address)

    def handle_status(self) -> None:
        """Handle the status that the executor returned. The executor resumes unless this raises."""
        context = self._context
        if context.status == Status.HOST:
            step: Callable[..., None] = self.code.objects[self._arguments[0]]
            step(*self._arguments[1 : context.detail])
        elif context.status == Status.WAITING:
            self.job.monitor.check_wait(self._get_current_wait())
        elif context.status == Status.PAUSED:
            self.job.check_during_call()
        elif context.status == Status.MISMATCH:
            comm = self.job.comms[context.comm]
            self.job.fail(MismatchError(comm.describe_mismatch_with(context.detail)))
        else:
            error = ctypes.cast(context.detail, ctypes.py_object)
            exception = error.value
            ctypes.pythonapi.Py_DecRef(error)
            raise exception

    def _get_current_wait(self) -> PendingWait:
        if self._wait is None or self._wait.is_over():
            backoff, wait_count = self._backoff, self._backoff.wait_count

            def is_over() -> bool:
                return backoff.wait_count != wait_count

            if self._context.comm:
                comm = self.job.comms[self._context.comm]
                call, timeout = comm.describe_current_call(), (comm.parent or comm).timeout
                self._wait = PendingWait(call, comm.list_pending_members, is_over, timeout)
            else:
                info: WaitInfo = self.code.objects[self._arguments[0]]
                self._wait = PendingWait(info.call, lambda: info.needs, is_over, info.timeout)
        return self._wait

    def handle_error(self, error: BaseException) -> None:
        """Fail the job if `error` ends a run that peers would otherwise keep waiting for."""
        is_argument_error = isinstance(error, TypeError | ValueError)
        is_recoverable = is_argument_error and not self._context.has_posted
        if isinstance(error, MismatchError):
            self.job.report(error)
        elif isinstance(error, WaitTimeoutError) or (self.comms and not is_recoverable):
            self.job.abort(error)
        if self._context.comm and self.job.has_failed and not self.job.has_ended:
            # A peer may still be reading arrays that the caller is now free to overwrite. A count
            # of -1 makes that peer's closing sync fail and raise the job's failure.
            get_core().exchange(self.job.comms[self._context.comm].get_posted_count_address(), -1)
        if self.comms:
            wait_for_cma_writes(self.job)


def wait_for_cma_writes(job: Job) -> None:
    """In a failed job, wait until no peer can write to private memory that the caller may free."""
    if job.has_failed and not job.has_ended:
        for pe, pid in job.local_pes.mapping.items():
            address = ctypes.addressof(job.states[pe]) + PeState.cma_write_count.offset
            # A process that is stopped or killed during a write finishes the system call first.
            while job.atomics.fetch_add(address, 0) and linux.is_live(pid):
                time.sleep(0.001)


process.handle_status = id(Executable.handle_status)
process.handle_error = id(Executable.handle_error)
