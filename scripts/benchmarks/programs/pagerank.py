"""PageRank by power iteration, which gathers the whole rank vector at every step."""

import numpy as np
from mpi4py import MPI

PAGE_COUNT, LINK_COUNT, DAMPING = 10_007, 2, 0.99

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
parts = np.array_split(np.arange(PAGE_COUNT), size)
counts = [len(part) for part in parts]

# Each permutation gives every page one link out and one link in.
random = np.random.default_rng(0)
sources = [random.permutation(PAGE_COUNT)[parts[rank]] for _ in range(LINK_COUNT)]
scores = np.empty(PAGE_COUNT)
change = np.empty(1)
for favorite in range(10):
    teleport = (1 - DAMPING) * (parts[rank] == favorite)
    local = np.full(counts[rank], 1 / PAGE_COUNT)
    for _ in range(100):
        comm.Allgatherv(local, [scores, counts])
        previous, local = local, teleport + DAMPING / LINK_COUNT * sum(map(scores.take, sources))
        comm.Allreduce(np.abs(local - previous).sum(keepdims=True), change)
    assert change[0] < 1e-9 and np.isclose(scores.sum(), 1) and scores.argmax() == favorite
