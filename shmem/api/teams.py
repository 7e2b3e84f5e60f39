"""Teams and contexts, which refer to each other.

A team is an ordered set of PEs with its own sequence of collectives. One-sided calls complete
before they return, so a context tracks nothing: it only selects the team that numbers `pe`.
"""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shmem import dispatch
from shmem.abi.rma import RmaOpcode
from shmem.abi.signature import Signature
from shmem.api.openshmem.constants import CTX, SESSION
from shmem.collectives.algorithms.registry import BARRIER
from shmem.collectives.slow_path import issue_collective
from shmem.collectives.team_handle import SHARED_TEAM_STATE, TeamHandle, TeamState, get_comm
from shmem.job.communicator import Communicator
from shmem.job.job import Job
from shmem.job.lifecycle import get_current_job
from shmem.rma.operations import FenceOperation
from shmem.scheduling.arguments import parse_count, parse_integer
from shmem.scheduling.call_scope import collective_call, find_comms
from shmem.scheduling.frameless import arg, fast_path
from shmem.scheduling.operands import parse_pe
from shmem.scheduling.ordering import forbid_stream_step, run_in_order
from shmem.scheduling.recording import forbid_capture
from shmem.scheduling.stream import Stream, submit_operations
from shmem.system.errors import HeapError, ShmemError
from shmem.teams.color_split import NO_COLOR, split_by_color
from shmem.teams.communicators import close_comm, open_comm, release_comm, split_comm

__all__ = [
    "CTX_DEFAULT", "CTX_INVALID", "TEAM_INVALID", "TEAM_SHARED", "TEAM_WORLD", "Ctx", "Team",
    "collective_call", "count_rejection", "fence", "pe_quiet", "quiet", "session_start",
    "session_stop",
]  # fmt: skip

_FENCE, _PE_FENCE = RmaOpcode.FENCE, RmaOpcode.PE_FENCE


def count_rejection(team: Team | None = None) -> None:
    """Record that a collective call on `team` raised an argument error on this PE.

    Unless all members record one, their next collective raises `MismatchError` instead of matching
    the wrong call.
    """
    # The caller is raising already. A failed job or an invalid team has no next collective.
    with suppress(Exception):
        for comm in find_comms([team]):
            comm.state.argument_errors += 1


class _Handle:
    """A reference to state that all its aliases share. All invalid handles of a class are equal."""

    _state: Any

    @classmethod
    def _from_state(cls, state: object) -> Self:
        handle = cls()
        handle._state = state
        return handle

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self._state is other._state or not (self or other)

    def __hash__(self) -> int:
        return id(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *exc_info: object) -> None:
        self.destroy()


class Team(TeamHandle, _Handle):
    """An ordered set of PEs. `Team(other)` is an alias of `other`; `Team()` is invalid."""

    def __init__(self, team: Team | None = None) -> None:
        if team is not None and not isinstance(team, Team):
            raise TypeError(f"Team: team must be a shmem.Team, not {type(team).__name__}")
        self._state = None if team is None else team._state

    def __bool__(self) -> bool:
        state = self._state
        return state is not None and not (state.comm and state.comm.closed)

    def __repr__(self) -> str:
        if self._state is None or not self:
            return "<invalid Team>"
        if comm := self._state.comm:
            return f"<Team of PEs {list(comm.members)}>"
        return "<Team of this host's PEs>" if self == TEAM_SHARED else "<Team of all PEs>"

    def my_pe(self) -> int:
        """Return this PE's number within the team."""
        return get_comm(get_current_job(), self).rank

    def n_pes(self) -> int:
        """Return the number of members."""
        return get_comm(get_current_job(), self).size

    def translate_pe(self, pe: int | None = None, team: Team | None = None) -> int:
        """Return the number in `team` (default: the world) of member `pe`, or -1 if absent."""
        job = get_current_job()
        comm, other = get_comm(job, self), get_comm(job, team)
        rank = comm.rank if pe is None else parse_pe("translate_pe: pe", pe, comm.size)
        member = comm.members[rank]
        return other.members.index(member) if member in other.members else -1

    def get_config(self) -> dict[str, int]:
        """Return the options that the team was created with."""
        get_comm(get_current_job(), self)
        assert self._state
        return {"num_contexts": self._state.num_contexts}

    def create_ctx(self, options: int = 0) -> Ctx:
        """Return a context whose calls number PEs within this team."""
        return Ctx.create(options, self)

    def set_timeout(self, seconds: float | None) -> None:
        """Limit each of this PE's waits in the team's collectives, overriding SHMEM_TIMEOUT."""
        get_comm(get_current_job(), self).timeout = _parse_timeout("set_timeout: seconds", seconds)

    @collective_call
    @fast_path("run_cached", BARRIER, None, None, None, None, arg.self, None)
    def sync(self) -> None:
        """Wait for all members, as `barrier` does."""
        issue_collective(BARRIER, None, None, None, None, self, None)

    @collective_call
    def split(self, color: int | None, key: int = 0) -> Team:
        """Return the team of the members that pass this `color`, ordered by `key` and then rank.

        Collective over this team. A member that passes `color=None` gets the invalid team.
        """
        color = NO_COLOR if color is None else parse_count("split: color", color)
        state = split_by_color(self, color, parse_count("split: key", key, -(1 << 63)))
        return Team._from_state(state)

    @collective_call
    def split_strided(
        self,
        start: int = 0,
        stride: int = 1,
        size: int | None = None,
        config: Mapping[str, int] | None = None,
        **options: int,
    ) -> Team:
        """Return the team of the `size` members `start`, `start + stride`, ...

        Collective over this team. The other members get the invalid team.
        """
        comm = get_comm(get_current_job(), self)
        options = {name.lower(): value for name, value in {**(config or {}), **options}.items()}
        num_contexts = parse_count("split_strided: num_contexts", options.pop("num_contexts", 0))
        if options:
            raise TypeError(
                f"split_strided: unknown option {min(options)!r}; expected num_contexts"
            )
        start = parse_pe("split_strided: start", start, comm.size)
        stride = parse_integer("split_strided: stride", stride)
        if size is None:
            size = len(range(start, comm.size if stride > 0 else -1, stride)) if stride else 1
        size = parse_count("split_strided: size", size, minimum=1)
        if not 0 <= start + (size - 1) * stride < comm.size or (stride == 0 and size > 1):
            raise ValueError(
                f"split_strided: start={start}, stride={stride}, size={size} does not select "
                f"distinct members of a team of {comm.size}"
            )
        ranks = [start + index * stride for index in range(size)]
        return _split_team(comm, ranks, [ranks], num_contexts)[0]

    @collective_call
    def split_2d(self, xrange: int) -> tuple[Team, Team]:
        """Return this PE's row team and column team in a grid with rows of `xrange` members.

        Collective over this team.
        """
        comm = get_comm(get_current_job(), self)
        width = min(parse_count("split_2d: xrange", xrange, minimum=1), comm.size)
        column_index = comm.rank % width
        ranks = list(range(comm.size))
        groups = [ranks[comm.rank - column_index :][:width], ranks[column_index::width]]
        row, column = _split_team(comm, width, groups)
        return row, column

    @classmethod
    def from_pes(cls, pes: Iterable[int], timeout: float | None = None) -> Team:
        """Return the team of `pes`, in that order. Collective over `pes` only.

        `timeout` limits each wait for a member, and then applies as with `set_timeout`.
        """
        forbid_capture("Team.from_pes")
        forbid_stream_step()
        job = get_current_job()
        members = [parse_pe("from_pes: an entry of pes", pe, job.n_pes) for pe in pes]
        if not members or len(set(members)) != len(members):
            raise ValueError(
                f"from_pes: pes must be non-empty and have no duplicates, not {members}"
            )
        timeout = _parse_timeout("from_pes: timeout", timeout)
        if job.pe not in members:
            return cls()
        return make_team(job, open_comm(job, members, "Team.from_pes", timeout))

    def destroy(self) -> None:
        """Release the team after this PE's calls on it complete. Predefined teams stay valid."""
        if (state := self._state) and state.job and state.comm:
            forbid_capture("Team.destroy")
            close_comm(state.job, state.comm, state.release or release_comm)
        elif self is not TEAM_WORLD and self is not TEAM_SHARED:
            self._state = None
            dispatch.clear_cache()  # cache keys include the identity of this alias


def _parse_timeout(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {seconds}")
    return None if seconds is None else float(seconds)


def _split_team(
    parent: Communicator, arguments: object, groups: list[list[int]], num_contexts: int = 0
) -> list[Team]:
    job = get_current_job()
    forbid_capture("splitting a team")
    checksum = zlib.crc32(repr(arguments).encode())

    def split() -> list[Team]:
        comms: list[Communicator | None] = []
        heap_error = None
        for ranks in groups:
            try:
                comms.append(split_comm(job, parent, ranks, Signature("team split"), checksum))
            except HeapError as error:  # other groups' members expect the next exchange
                heap_error = error
        if heap_error:
            for comm in filter(None, comms):
                close_comm(job, comm)
            raise heap_error
        return [make_team(job, comm, num_contexts) if comm else Team() for comm in comms]

    return run_in_order(job, [parent], split)


def make_team(job: Job, comm: Communicator, num_contexts: int = 0) -> Team:
    return Team._from_state(TeamState(job, comm, num_contexts))


TEAM_WORLD = Team._from_state(TeamState())
TEAM_SHARED = Team._from_state(SHARED_TEAM_STATE)
TEAM_INVALID = Team()


@dataclass(eq=False)
class _ContextState:
    """The state that all aliases of a context share."""

    team: Team


_DEFAULT_STATE = _ContextState(TEAM_WORLD)


class Ctx(_Handle):
    """A communication context. `Ctx(other)` is an alias of `other`; `Ctx()` is invalid."""

    def __init__(self, ctx: Ctx | None = None) -> None:
        self._state: _ContextState | None = None if ctx is None else _check_context(ctx)._state

    @staticmethod
    def create(options: int = 0, team: Team | None = None) -> Ctx:
        """Return a context that numbers PEs within `team`, and is valid as long as `team` is."""
        get_comm(get_current_job(), team)
        if parse_count("Ctx.create: options", options) & ~sum(CTX):
            raise ValueError(
                f"Ctx.create: options must be a combination of the CTX flags, not {options}"
            )
        return Ctx._from_state(_ContextState(Team(TEAM_WORLD if team is None else team)))

    def __bool__(self) -> bool:
        return self._state is not None and bool(self._state.team)

    def destroy(self) -> None:
        """Invalidate the context. `CTX_DEFAULT` stays valid."""
        if self._state and self._state is not _DEFAULT_STATE:
            self._state.team = Team()
        elif self is not CTX_DEFAULT:
            self._state = None

    def get_team(self) -> Team:
        if self._state is None or not self:
            raise ShmemError("Ctx.get_team: the context is invalid")
        return Team(self._state.team)

    def fence(self) -> None:
        fence(self)

    def quiet(self) -> None:
        quiet(self)

    def pe_quiet(self, pes: int | Iterable[int]) -> None:
        pe_quiet(pes, self)

    def session_start(self, options: int = 0, config: Mapping[str, int] | None = None) -> None:
        session_start(options, config, self)

    def session_stop(self) -> None:
        session_stop(self)


CTX_DEFAULT = Ctx._from_state(_DEFAULT_STATE)
CTX_INVALID = Ctx()


def _check_context(ctx: object) -> Ctx:
    if not isinstance(ctx, Ctx):
        raise TypeError(f"ctx must be a shmem.Ctx, not {type(ctx).__name__}")
    return ctx


def get_world_pe(ctx: Ctx, pe: int) -> int:
    """Translate `pe` from the team of `ctx` to the world."""
    state = _check_context(ctx)._state
    if state is _DEFAULT_STATE:
        return pe
    if state is None or not state.team:
        raise ValueError("ctx: the context is invalid, because it or its team was destroyed")
    members = get_comm(get_current_job(), state.team).members
    return members[parse_pe("pe", pe, len(members))]


def quiet(ctx: Ctx | None = None, stream: Stream | None = None) -> None:
    """Make this PE's earlier writes, including those via `ptr`, visible before later accesses."""
    if ctx is not None:
        _check_context(ctx)  # OpenSHMEM allows `CTX_INVALID` here
    if stream is not None or dispatch.run_rma(_FENCE) is None:
        submit_operations(get_current_job(), [FenceOperation()], stream)


def fence(ctx: Ctx | None = None, stream: Stream | None = None) -> None:
    """Order this PE's earlier writes before its later writes. Equivalent to `quiet`."""
    quiet(ctx, stream)


def pe_quiet(pes: Any, ctx: Ctx | None = None, stream: Stream | None = None) -> None:
    """Run `quiet` for the writes to `pes`, which is one PE or several."""
    if ctx is None and stream is None and dispatch.run_rma(_PE_FENCE, pes):
        return
    if ctx is None or _check_context(ctx):
        n_pes = (TEAM_WORLD if ctx is None else ctx.get_team()).n_pes()
        for pe in pes if np.iterable(pes) else [pes]:
            parse_pe("pe_quiet: an entry of pes", pe, n_pes)
        quiet(ctx, stream)


def session_start(
    options: int = 0, config: Mapping[str, int] | None = None, ctx: Ctx | None = None
) -> None:
    """Start a session on `ctx`. Its hints have no effect, since no call is deferred."""
    if ctx is not None:
        _check_context(ctx)
    if parse_count("session_start: options", options) & ~sum(SESSION):
        raise ValueError(f"session_start: options must be 0 or CTX_SESSION_BATCH, not {options}")
    for name, value in (config or {}).items():
        if name.lower() != "total_ops":
            raise TypeError(f"session_start: unknown option {name!r}; expected total_ops")
        parse_integer("session_start: total_ops", value)


def session_stop(ctx: Ctx | None = None) -> None:
    """End the session on `ctx`, if any. As in OpenSHMEM, this completes and orders nothing."""
    if ctx is not None:
        _check_context(ctx)
