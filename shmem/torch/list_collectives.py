"""The collectives on lists of tensors, which are separate in memory and so move one by one.

Each starts with the same collective on zero elements, which detects mismatched calls.
"""

from collections.abc import Sequence

import numpy as np

import shmem
from shmem.job.lifecycle import get_current_job

RESERVED_TAG = 1 << 32  # torch's tags are C ints, so this one and all above are free


def _make_empty(like: np.ndarray) -> np.ndarray:
    return np.empty(0, like.dtype)


def allgather(targets: Sequence[np.ndarray], source: np.ndarray, team: shmem.Team) -> None:
    shmem.allgather(_make_empty(source), _make_empty(source), team)
    own_rank = team.my_pe()
    if any(np.may_share_memory(source, target) for target in targets[:own_rank]):
        source = source.copy()
    for rank, target in enumerate(targets):
        shmem.broadcast(target, source if rank == own_rank else None, rank, None, team)


def reduce_scatter(
    target: np.ndarray, sources: Sequence[np.ndarray], op: str, team: shmem.Team
) -> None:
    shmem.reduce_scatter(_make_empty(target), _make_empty(target), op, team)
    own_rank = team.my_pe()
    is_needed_later = any(np.may_share_memory(target, source) for source in sources[own_rank + 1 :])
    result = np.empty_like(target) if is_needed_later else target
    for rank, source in enumerate(sources):
        shmem.reduce_to(result, source, rank, op, team)
    if is_needed_later:
        np.copyto(target, result)


def gather(targets: Sequence[np.ndarray], source: np.ndarray, root: int, team: shmem.Team) -> None:
    shmem.gather(_make_empty(source), _make_empty(source), root, team)
    _exchange_arrays("gather", dict(enumerate(targets)), {root: source}, team)


def scatter(target: np.ndarray, sources: Sequence[np.ndarray], root: int, team: shmem.Team) -> None:
    shmem.scatter(_make_empty(target), _make_empty(target), root, team)
    _exchange_arrays("scatter", {root: target}, dict(enumerate(sources)), team)


def alltoall(
    targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], team: shmem.Team
) -> None:
    shmem.alltoall(_make_empty(sources[0]), _make_empty(sources[0]), None, team)
    _exchange_arrays("all_to_all", dict(enumerate(targets)), dict(enumerate(sources)), team)


def alltoallv(
    target: np.ndarray,
    source: np.ndarray,
    send_counts: list[int],
    recv_counts: list[int],
    team: shmem.Team,
) -> None:
    """Run `shmem.alltoallv` with counts of elements, for which both arrays must be flat."""
    flat = target if target.ndim == 1 else np.empty(target.size, target.dtype)
    shmem.alltoallv(flat, source.reshape(-1), send_counts, recv_counts, None, None, team)
    if flat is not target:
        np.copyto(target, flat.reshape(target.shape))


def _exchange_arrays(
    call: str, targets: dict[int, np.ndarray], sources: dict[int, np.ndarray], team: shmem.Team
) -> None:
    sends = []
    for rank, source in sources.items():
        is_overwritten = any(np.may_share_memory(source, target) for target in targets.values())
        data = source.copy() if is_overwritten else source
        sends.append(shmem.isend(data, rank, RESERVED_TAG, team))
    receives = {
        rank: shmem.irecv(target, rank, RESERVED_TAG, team) for rank, target in targets.items()
    }
    for request in (*receives.values(), *sends):
        request.wait()
    for rank, request in receives.items():
        if request.count != targets[rank].size:
            get_current_job().fail(
                shmem.MismatchError(
                    f"{call}: rank {rank} of the group sent {request.count} elements, but rank "
                    f"{team.my_pe()} expects {targets[rank].size}. Make the sizes agree."
                )
            )
