"""Check the order of hierarchical sums. The arguments are the PE counts of the hosts."""

import os
import sys

import numpy as np

import shmem
from shmem.launcher.rendezvous import count_usable_cores

pe_counts = [int(count) for count in sys.argv[1:]]
pe = shmem.my_pe()
values = np.random.default_rng(1).normal(size=(shmem.n_pes(), 2 << 20)).astype("f4")
hosts = np.split(values, np.cumsum(pe_counts)[:-1])
expected = sum(sum(host) for host in hosts)
for count in (0, 1, 4096, 4097, 2 << 20):
    data = values[pe, :count].copy()
    shmem.allreduce(data, data)
    assert (data == expected[:count]).all()
for count in (3, 5001):
    source, target = values[pe, :count], np.zeros(count, "f4")
    shmem.reduce_to(target, source, root=2)
    assert (target == expected[:count] * (pe == 2)).all()
    shmem.allreduce(target, source, "avg")
    assert (target == sum(values[:, :count]) / shmem.n_pes()).all()
    halves = np.full(count, [2048, 1, 1, 0, 0][pe], "f2")
    shmem.allreduce(halves, halves)
    assert (halves == 2050).all()
share = max(1, count_usable_cores() // shmem.TEAM_SHARED.n_pes())
assert os.environ["OPENBLAS_NUM_THREADS"] == str(share)
