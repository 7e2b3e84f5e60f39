"""The order of a communicator's calls: each takes a ticket when issued, wherever it runs."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shmem.abi.layout import CommState
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.scheduling.parking import increment_counter, park_until
from shmem.scheduling.wait import wait_for_count
from shmem.system.errors import ShmemError

_ISSUING_OFFSET = CommState.issue_lock.offset
# A call locks communicators with a unique token, so that it releases only its own locks wherever
# it is interrupted. The compiled fast path uses the token 1.
_issue_tokens = itertools.count(2)
# For a communicator whose queued calls any thread may run: a function that runs those whose ticket
# numbers are below its argument.
ticket_runners: dict[Communicator, Callable[[int], object]] = {}


class _ThreadState(threading.local):
    is_worker = False


thread_state = _ThreadState()


def forbid_stream_step() -> None:
    if thread_state.is_worker:
        raise ShmemError(
            "a step of a stream, such as a host_call, made a collective call. It has no position "
            "in the team's issue order, so it could match the wrong call on other PEs. Make the "
            "call outside the step, with stream=."
        )


def is_nested_comm(job: Job, comm: Communicator) -> bool:
    """Return whether `comm` orders the collectives inside a kernel that holds a ticket."""
    return comm.address not in job.comms


class OrderTicket(NamedTuple):
    comm: Communicator
    number: int
    argument_errors: int

    @classmethod
    def get_next(cls, comm: Communicator) -> OrderTicket:
        return cls(comm, comm.state.issued, comm.state.argument_errors)

    def wait(self, job: Job) -> None:
        comm, number, argument_errors = self
        if comm.state.completed < number:  # tickets complete with the GIL held
            completed = comm.address + CommState.completed.offset
            if run := ticket_runners.get(comm):
                run(number)
            if thread_state.is_worker:  # only the next in order polls
                park_until(job, completed, number - 1)
            wait_for_count(job, "a wait for the team's calls on streams", [], completed, number)
        comm.state.call_argument_errors = argument_errors

    def complete(self, job: Job) -> None:
        increment_counter(job, self.comm.address + CommState.completed.offset, self.number + 1)


def issue_call[Result](
    job: Job, comms: Sequence[Communicator], start: Callable[[list[OrderTicket]], Result]
) -> Result:
    """Call `start` with the next ticket of each of `comms`, while holding their issue locks."""
    return run_in_order(job, comms, lambda: start([*map(OrderTicket.get_next, comms)]), waits=False)


def run_in_order[Result](
    job: Job, comms: Sequence[Communicator], work: Callable[[], Result], waits: bool = True
) -> Result:
    """Run `work` with the issue locks of `comms`; if it `waits`, after their queued operations."""
    token = next(_issue_tokens)
    try:
        try:
            for comm in comms:
                if comm.closed:
                    raise ValueError("the team was destroyed")
                if thread_state.is_worker and not is_nested_comm(job, comm):
                    forbid_stream_step()
                if job.atomics.compare_exchange(comm.address + _ISSUING_OFFSET, 0, token):
                    raise ShmemError(
                        f"PE {job.pe} issued a call on a team while another thread, or a call that "
                        "runs this code, was issuing one. Give each thread its own team."
                    )
            for comm in comms if waits else ():
                if (state := comm.state).completed == state.issued:
                    state.call_argument_errors = state.argument_errors
                else:
                    OrderTicket.get_next(comm).wait(job)
            return work()
        finally:
            for comm in comms:
                if comm.state.issue_lock == token:
                    comm.state.issue_lock = 0
    except TypeError, ValueError, ShmemError:
        raise
    except BaseException as error:
        # After Ctrl-C, for example, the members may have completed different parts of the call.
        if comms:
            job.abort(error)
        raise
