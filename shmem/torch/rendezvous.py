"""The job under the process groups: started through torch's store, ended with the last group."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

import shmem
from shmem.bootstrap.address import Address
from shmem.bootstrap.environment import format_multi_host_hint, is_multi_host_launch
from shmem.job import lifecycle
from shmem.job.job import get_active_job
from shmem.system.linux import get_memory_domain


@dataclass
class _State:
    # The global rank of each PE, if the job was started here and not by the program.
    ranks: list[int] | None = None
    teams: list[shmem.Team] = field(default_factory=list)
    # Rank 0 serves a TCP store. If that closed with its group, a faster rank's next
    # init_process_group could connect just before.
    store: dist.Store | None = None


_state = _State()


def create_team(
    store: dist.Store, ranks: Sequence[int], rank: int, timeout: float | None
) -> shmem.Team:
    """Create the team of the global `ranks`, in which this process has the index `rank`."""
    if (job := get_active_job()) and job.has_failed and not _state.teams:
        lifecycle.stop_job()
    try:
        if get_active_job() is None:
            _state.ranks, _state.teams = None, []
            if isinstance(store._underlying_non_prefix_store, dist.TCPStore):
                _state.store = store
            address = None if is_multi_host_launch() else _negotiate_address(store, ranks, rank)
            lifecycle.start_job(rank, len(ranks), address, timeout=timeout)
            _state.ranks = list(ranks)
        job_ranks = _state.ranks or range(shmem.n_pes())
        if job_ranks[shmem.my_pe()] != ranks[rank] or not set(ranks) <= set(job_ranks):
            raise shmem.BootstrapError(
                f"rank {ranks[rank]} cannot join a group of ranks {list(ranks)}: it is already PE "
                f"{shmem.my_pe()} of a shmem job of ranks {list(job_ranks)}. Make the group of all "
                "ranks first, and before any other shmem call."
            )
        team = shmem.Team.from_pes(map(job_ranks.index, ranks), timeout)
    except BaseException:
        _stop_unused_job()
        raise
    _state.teams.append(team)
    return team


def destroy_team(team: shmem.Team) -> None:
    if any(other is team for other in _state.teams):
        _state.teams = [other for other in _state.teams if other is not team]
        team.destroy()
        _stop_unused_job()


def _negotiate_address(store: dist.PrefixStore, ranks: Sequence[int], rank: int) -> Address:
    """Return the abstract socket that the first of `ranks` to arrive proposed.

    Successive jobs share it, so ranks agree even after an init that only some of them attempted.
    """
    # Below the prefixes for the device and for the group, whose name counts those attempts.
    store = store.underlying_store.underlying_store
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    key = f"shmem/{restart_count}/{hash(tuple(ranks))}"
    proposal = f"{ranks[rank]} {get_memory_domain()} shmem-{secrets.token_hex(16)}"
    first_rank, domain, socket_name = store.compare_set(key, "", proposal).decode().split()
    if domain != get_memory_domain():
        raise shmem.BootstrapError(
            f"rank {ranks[rank]} is on another host, or in another container, than rank "
            f"{first_rank}. {format_multi_host_hint(len(ranks))}"
        )
    return Address(socket_name, None)


def _stop_unused_job() -> None:
    if _state.ranks and not _state.teams:
        _state.ranks = None
        lifecycle.stop_job()
