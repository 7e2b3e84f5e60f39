"""The state of a communicator, and the base of the classes that give `Comm` its methods."""

import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

from shmem.api.teams import TEAM_WORLD, Team
from shmem.job import lifecycle
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.mpi4py.errhandler import ErrhandlerHolder, ErrhandlerState
from shmem.mpi4py.errors import ERR_COMM, ERR_RANK, MPIException
from shmem.scheduling.call_scope import CommOwner
from shmem.scheduling.frameless import fast_path

_cached_states: set[CommState] = set()
_started_jobs: WeakSet[Job] = WeakSet()


def _start_job() -> None:
    """Start the job if this is its first use. A rank may take any time to get there."""
    if lifecycle.can_start_implicitly():
        has_timeout = "SHMEM_BOOTSTRAP_TIMEOUT" in os.environ
        _started_jobs.add(lifecycle.start_job(timeout=None if has_timeout else math.inf))


def is_started_here(job: Job) -> bool:
    return job in _started_jobs


class CommState(ErrhandlerState):
    """What all aliases of a communicator share."""

    def __init__(self, team: Team | None = None, topology: Any = None) -> None:
        super().__init__()
        self.team = team  # None until `Idup` completes, and once freed
        self.topology = topology
        self.extensions: dict[object, Any] = {}  # see `close_extensions`
        self.handles: dict[int, ref[CommBase]] = {}  # those with caches, by id

    def get_team(self) -> Team:
        if self.team is None:
            raise MPIException(ERR_COMM, "the communicator was freed, or its Idup is incomplete")
        return self.team

    def get_rank_and_size(self) -> tuple[int, int]:
        """Return both without the job, which a forked child does not have."""
        team_state: Any = self.get_team()._state
        return team_state.comm.rank, team_state.comm.size

    def close_extensions(self) -> None:
        for extension in [*self.extensions.values()]:
            if hasattr(extension, "close"):
                extension.close()

    def detach(self) -> None:
        """Forget the job or the team, which has ended."""
        _cached_states.discard(self)
        while self.handles:
            if (handle := self.handles.popitem()[1]()) is not None:
                handle._drop_cache()
        self.extensions.clear()


class PredefinedCommState(CommState):
    """The state of COMM_WORLD or COMM_SELF, which belong to whichever job is running."""

    def __init__(self, name: str, is_world: bool) -> None:
        super().__init__()
        self.name, self._is_world = name, is_world
        self._lock = threading.RLock()

    def get_team(self) -> Team:
        _start_job()
        pe = lifecycle.get_current_job().pe
        with self._lock:
            if self.team is None:
                self.team = TEAM_WORLD if self._is_world else Team.from_pes([pe])
                _cached_states.add(self)
        return self.team

    def get_rank_and_size(self) -> tuple[int, int]:
        _start_job()
        return lifecycle.get_rank_and_size() if self._is_world else (0, 1)

    def detach(self) -> None:
        super().detach()
        self.team, self._lock = None, threading.RLock()
        self.attributes, self.keyvals = {}, {}  # libraries keep their duplicates there


def _detach_states() -> None:
    while _cached_states:
        _cached_states.pop().detach()


lifecycle.on_finalize.append(_detach_states)
lifecycle.on_fork.append(_detach_states)


class CommBase(ErrhandlerHolder, CommOwner, error_class=ERR_COMM):
    """The first read of a missing attribute `x` or `_x` caches the result of `_create_x()`.

    Later reads then cost no call. The cache is dropped by `Free`, and when the job ends.
    """

    __slots__ = ("_comm_info", "_offload", "team")  # which fast paths read

    _comm_info: int
    _offload: Callable[..., Any]
    team: Team
    rank: int
    size: int
    _cached_names: tuple[str, ...] = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            create: Callable[..., Any] | None = getattr(
                type(self), f"_create_{name.removeprefix('_')}", None
            )
            if create is None:
                message = f"{type(self).__name__!r} object has no attribute {name!r}"
                raise AttributeError(message, name=name, obj=self)
            state = self._get_state()
            value = create(self)
            self._cached_names += (name,)
            state.handles[id(self)] = ref(self)
            _cached_states.add(state)
            setattr(self, name, value)
            return value

    def _drop_cache(self) -> None:
        names, self._cached_names = self._cached_names, ()
        for name in set(names):
            delattr(self, name)

    def _create_team(self) -> Team:
        return self._state.get_team()

    def _create_rank(self) -> int:
        return int(self._state.get_rank_and_size()[0])

    def _create_size(self) -> int:
        return int(self._state.get_rank_and_size()[1])

    def _get_comms(self) -> Sequence[Communicator]:
        return self.team._get_comms()

    def _parse_rank(self, name: str, value: Any, error_class: int = ERR_RANK) -> int:
        if not 0 <= (rank := operator.index(value)) < self.size:
            detail = f"{name} must be from 0 to {self.size - 1}, not {rank}"
            raise self._make_error(error_class, detail)
        return rank

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size


def comm_fast_path(entry_name: str, *operands: object, handle_type: type | None = None) -> Any:
    """As `fast_path`, for a method of a communicator."""
    return fast_path(entry_name, *operands, get_self_type=lambda: CommBase, handle_type=handle_type)
