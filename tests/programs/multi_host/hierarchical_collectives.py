"""Check the two-level collectives on both sides of each threshold, on a team with uneven hosts."""

import mmap
import os

import numpy as np

import shmem
from shmem.internode import routed
from shmem.internode.connection import get_connection
from shmem.job.job import get_active_job

routed.MIN_ROUTED_HOSTS = 3
shmem.init()
job = get_active_job()
initial_blocks = os.fstat(job.segment._get_fd()).st_blocks
# In reverse order, so that no host's leader is its first PE.
team = shmem.TEAM_WORLD.split(0, -shmem.my_pe())
if shmem.TEAM_SHARED.n_pes() == 1:  # one communicator of its own, and three small replicas
    growth = 512 * (os.fstat(job.segment._get_fd()).st_blocks - initial_blocks)
    assert growth < 1.5 * job.tuning.comm_bytes, growth
connection, comm_count = get_connection(job), len(job.comms)
rank, size = team.my_pe(), team.n_pes()
connection._track_exchanges = lambda: None  # a long wait would send active messages of its own
shmem.barrier(team)
active_message_count = connection.eager.sent.sum()

for count in (0, 3, 2048, 2049, 5461, 5462, 600_001):
    values = np.random.default_rng(count).integers(1 << 40, size=(size, count))
    gathered = np.zeros_like(values)
    gathered[rank] = values[rank]
    shmem.allgather(gathered, gathered[rank], team=team)
    assert (gathered == values).all()
    for root in (0, size - 1):
        target = np.zeros(count, int)
        shmem.reduce_to(target, values[rank], root, "max", team=team)
        assert (target == values.max(axis=0) * (rank == root)).all()
        shmem.broadcast(target, values[rank], root, team=team)
        assert (target == values[root]).all()
        shmem.scatter(target, values, root, team=team)
        assert (target == values[rank]).all()
        gathered[:] = 0
        shmem.gather(gathered, values[rank], root, team=team)
        assert (gathered == values * (rank == root)).all()
    shmem.alltoall(gathered, values + rank, team=team)
    assert (gathered == values[rank] + np.arange(size)[:, None]).all()
    # Sums of these round differently in any order but that of the ranks.
    terms = [(values / (member + 7)).astype(np.float32) for member in range(size)]
    total = np.empty(count, np.float32)
    shmem.reduce_scatter(total, terms[rank], team=team)
    assert (total == sum(terms)[rank]).all()
    shmem.scan(total, terms[rank][0], team=team)
    assert (total == sum(terms[: rank + 1])[0]).all()
    shmem.scan(total, terms[rank][0], exclusive=True, team=team)
    assert (total == sum(terms[:rank], np.zeros_like(terms[0]))[0]).all()

assert connection.eager.sent.sum() == active_message_count  # no member messaged every host
read_only = np.frombuffer(mmap.mmap(-1, 1 << 20, prot=mmap.PROT_READ))
for root in range(size):  # a root that wrote to its source would crash
    assert not shmem.broadcast_object(read_only, root, team=team).any()
team.destroy()
assert len(job.comms) == comm_count - 1
