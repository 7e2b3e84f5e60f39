"""`monitored_barrier`: rank 0 collects a message from each rank, and names those that are late."""

import numpy as np

import shmem
from shmem.job.lifecycle import get_current_job
from shmem.torch.list_collectives import RESERVED_TAG
from shmem.torch.work import poll_until

_TAG = RESERVED_TAG + 1
_NO_DATA = np.empty(0, np.uint8)


def run_monitored_barrier(team: shmem.Team, timeout: float, wait_all_ranks: bool) -> None:
    """The messages contain the phrases that programs written for Gloo search for."""
    if rank := team.my_pe():
        try:
            shmem.sendrecv(_NO_DATA, _NO_DATA, 0, 0, _TAG, _TAG, team)
        except shmem.PeerError as error:
            raise shmem.PeerError(
                f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank 0: {error}"
            ) from None
        return
    peers = range(1, team.n_pes())
    pending = {peer: shmem.irecv(_NO_DATA, peer, _TAG, team) for peer in peers}

    def have_all_arrived() -> bool:
        for peer in list(pending):
            if pending[peer].test():
                del pending[peer]
        return not pending

    def describe_late_ranks() -> str:
        late = list(pending)[: None if wait_all_ranks else 1]
        subject = "Ranks" if wait_all_ranks else "Rank"
        return f"{subject} {', '.join(map(str, late))} failed to pass monitoredBarrier"

    try:
        is_complete = poll_until(have_all_arrived, timeout)
    except shmem.PeerError as error:
        raise shmem.PeerError(f"{describe_late_ranks()}: {error}") from None
    if not is_complete:
        timeout_error = shmem.WaitTimeoutError(
            f"Rank 0 timed out in monitoredBarrier after {timeout:g} s: {describe_late_ranks()}"
        )
        get_current_job().abort(timeout_error)
        raise timeout_error
    for peer in peers:
        shmem.send(_NO_DATA, peer, _TAG, team)
