"""Shared memory, atomics and locks with even PEs on one host and odd PEs on another."""

import sys
import time

import numpy as np

import shmem

pe, host = shmem.my_pe(), shmem.TEAM_SHARED
local_pes = [pe % 2, pe % 2 + 2]
assert [host.translate_pe(rank) for rank in range(host.n_pes())] == local_pes
own_rank = shmem.full(1, pe)
assert [peer for peer in range(4) if shmem.ptr(own_rank, peer) is not None] == local_pes
assert shmem.peers(own_rank, host).ravel().tolist() == local_pes
try:
    sys.exit(f"peers returned {shmem.peers(own_rank)}")
except ValueError as error:
    assert "another host" in str(error)
peer_rank = np.zeros(1, int)
shmem.sendrecv(peer_rank, own_rank, 1 - host.my_pe(), 1 - host.my_pe(), team=host)
assert peer_rank == pe ^ 2

counter, guarded, lock = shmem.zeros(1, "u2"), shmem.zeros(1, int), shmem.Lock()
total = shmem.zeros(1, "f4")
tickets, all_tickets = np.zeros(25, int), np.zeros(100, int)
for index in range(25):
    tickets[index] = shmem.atomic_fetch_inc(counter, 1)
    shmem.atomic_add(total, 0.5, 2)
    with lock:
        shmem.p(guarded, shmem.g(guarded, 3) + 1, 3)
shmem.allgather(all_tickets, tickets)
assert sorted(all_tickets) == list(range(100))
assert (shmem.g(guarded, 3), shmem.g(total, 2)) == (100, 50)
if pe == 0:  # the memory of an exited PE stays accessible
    time.sleep(0.3)
    assert shmem.g(own_rank, 1) == 1
