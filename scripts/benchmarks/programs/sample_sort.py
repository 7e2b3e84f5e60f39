"""Sample sort of many batches of keys, each gathered on rank 0 and checked there."""

import numpy as np
from mpi4py import MPI

BATCH_COUNT, LOCAL_SIZE, SAMPLE_COUNT = 400, 4000, 16

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
random = np.random.default_rng(rank)

for _ in range(BATCH_COUNT):
    keys = np.sort(random.integers(1 << 30, size=LOCAL_SIZE, dtype=np.int32))
    total = comm.reduce(int(keys.sum()), root=0)

    samples = comm.gather(keys[:: LOCAL_SIZE // SAMPLE_COUNT], root=0)
    splitters = np.sort(np.concatenate(samples))[SAMPLE_COUNT::SAMPLE_COUNT] if rank == 0 else None
    splitters = comm.bcast(splitters, root=0)

    send_counts = np.diff([0, *keys.searchsorted(splitters), LOCAL_SIZE])
    receive_counts = np.empty_like(send_counts)
    comm.Alltoall(send_counts, receive_counts)
    bucket = np.empty(receive_counts.sum(), np.int32)
    comm.Alltoallv([keys, send_counts], [bucket, receive_counts])
    bucket.sort()

    counts = comm.gather(len(bucket), root=0)
    result = np.empty(LOCAL_SIZE * size, np.int32) if rank == 0 else None
    comm.Gatherv(bucket, [result, counts] if rank == 0 else None, root=0)
    if rank == 0:
        assert (result[:-1] <= result[1:]).all() and result.sum() == total
