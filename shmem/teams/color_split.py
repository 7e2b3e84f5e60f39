"""`Team.split`, which reuses the communicators of an identical earlier split.

Libraries split and free in loops, and new buffers and programs would be most of the cost. So the
latest destroyed communicators stay intact as *spares*. With its color and key, each member offers
the split that its spare for those arguments came from. If all offer the same one, they continue
with its communicators, whose sequence numbers agree since their members made the same calls.
"""

import struct
from functools import partial

from shmem.abi.signature import Signature
from shmem.collectives.frames import FrameCall, exchange_frames
from shmem.collectives.team_handle import TeamHandle, TeamState, get_comm
from shmem.job.communicator import Communicator
from shmem.job.job import Job, JobLocal
from shmem.job.lifecycle import get_current_job
from shmem.scheduling.ordering import run_in_order
from shmem.teams.communicators import make_comm_name, release_comm, split_comm

NO_COLOR = -1
_MAX_SPARES = 4
_NO_SPLIT = 0
_CALL = FrameCall("Team.split")
_MESSAGE = struct.Struct("3q")  # the color, the key and the offered split

type _Arguments = tuple[tuple[int, ...], int, int]  # the parent's members, the color and the key
type _Spare = tuple[int, Communicator | None]  # the split, and its communicator unless NO_COLOR

_spares = JobLocal(lambda job: dict[_Arguments, _Spare]())


def split_by_color(
    team: TeamHandle, color: int, key: int, call: FrameCall = _CALL
) -> TeamState | None:
    """Return the state of the team of the members with this `color`, or None for NO_COLOR."""
    job = get_current_job()
    parent, spares = get_comm(job, team), _spares.get(job)
    arguments = parent.members, color, key
    split_id, comm = spare = spares.pop(arguments, (_NO_SPLIT, None))
    try:
        frames = exchange_frames(call, _MESSAGE.pack(color, key, split_id), None, team)
    except BaseException:
        spares.setdefault(arguments, spare)
        raise
    words = memoryview(b"".join(frames)).cast("q").tolist()
    if split_id != _NO_SPLIT and words[2::3].count(split_id) == parent.size:
        name = make_comm_name(job, parent.name, comm.members if comm else ())
        comm = comm and _reopen_comm(job, comm, name)
    else:
        if comm:
            release_comm(job, comm)
        ranks = [rank for rank, each in enumerate(words[::3]) if each == color != NO_COLOR]
        ranks.sort(key=words[1::3].__getitem__)  # stable: equal keys keep the parent's order
        comm = run_in_order(
            job, [parent], partial(split_comm, job, parent, ranks, Signature(call.name))
        )
        split_id = hash((parent.name, job.opened_comm_counts[parent.name])) | 1
    if not job.world.shares_memory:  # the transport has state of its own for each communicator
        return TeamState(job, comm) if comm else None
    if comm is None:
        _keep_spare(arguments, split_id, job, None)
        return None
    return TeamState(job, comm, 0, partial(_keep_spare, arguments, split_id))


def _reopen_comm(job: Job, closed: Communicator, name: int) -> Communicator:
    """Return a new object, so that whatever refers to the destroyed team stays invalid."""
    comm = object.__new__(Communicator)
    comm.__dict__ = closed.__dict__.copy()
    comm.name, comm.closed, comm.timeout = name, False, None
    comm.state.argument_errors = 0
    job.comms[comm.address] = comm
    return comm


def _keep_spare(arguments: _Arguments, split_id: int, job: Job, comm: Communicator | None) -> None:
    spares, spare = _spares.get(job), (split_id, comm)
    if spares.setdefault(arguments, spare) is spare:
        comm = None
        if len(spares) > _MAX_SPARES:
            oldest, *_ = spares.copy()
            _, comm = spares.pop(oldest, (_NO_SPLIT, None))  # unless another thread took it
    if comm:
        release_comm(job, comm)
