"""The state behind a `Team`, and its resolution to a communicator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shmem.job.communicator import Communicator
from shmem.job.job import Job, get_active_job
from shmem.job.lifecycle import get_current_job
from shmem.scheduling.call_scope import CommOwner


class InvalidTeamError(ValueError, RuntimeError):
    """An argument error that shmem4py programs catch as a RuntimeError."""


@dataclass(eq=False)
class TeamState:
    """The state that all aliases of a team share. A predefined team has no `job` or `comm`."""

    job: Job | None = None
    comm: Communicator | None = None
    num_contexts: int = 0
    release: Callable[[Job, Communicator], None] | None = None  # in place of freeing the memory


SHARED_TEAM_STATE = TeamState()


class TeamHandle(CommOwner):
    """The base class of `shmem.Team`. `_state` is None in the invalid team."""

    _state: TeamState | None

    def _get_comms(self) -> Sequence[Communicator]:
        return [get_comm(get_current_job(), self)]


def get_comm(job: Job, team: TeamHandle | None) -> Communicator:
    """Return the communicator of `team`, or of the world if `team` is None."""
    if team is None:
        return job.world
    if not isinstance(team, TeamHandle):
        raise TypeError(f"team must be a shmem.Team, not {type(team).__name__}")
    state = team._state
    if state is None or (state.comm and state.comm.closed):
        raise InvalidTeamError(f"team is invalid: it was destroyed, or PE {job.pe} is not a member")
    if state.job and state.job is not job:
        state.job.check()
    return state.comm or (job.host if state is SHARED_TEAM_STATE else job.world)


def get_rank(team: TeamHandle | None) -> int:
    """Return this PE's number in `team`. Unlike `get_comm`, it may miss that the job has failed."""
    job = get_active_job() or get_current_job()
    return job.pe if team is None else get_comm(job, team).rank
