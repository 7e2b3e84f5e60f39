"""put and get from inside a kernel, timed block by block by the profiler."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import shmem

from .library import open_allocator


@shmem.kernel(writes=("remote",))
def put_rows(block: int, n_blocks: int, remote: np.ndarray, local: np.ndarray, pe: int) -> None:
    shmem.put(remote[block], local[block], pe)


@shmem.kernel(writes=("local",))
def get_rows(block: int, n_blocks: int, remote: np.ndarray, local: np.ndarray, pe: int) -> None:
    shmem.get(local[block], remote[block], pe)


def profile_blocks(name: str, sizes: Sequence[int], blocks: int, calls: int, path: Path) -> None:
    """Profile transfers between each PE and the next. PE 0 writes a line per size to `path`."""
    kernel = put_rows if name == "put" else get_rows
    peer = (shmem.my_pe() + 1) % shmem.n_pes()
    for index, nbytes in enumerate(sorted({max(size // blocks, 1) for size in sizes})):
        local = np.ones((blocks, nbytes), np.uint8)
        with open_allocator("heap") as allocate:
            remote = allocate(local.size, local.dtype).reshape(local.shape)
            kernel(remote, local, peer, blocks=blocks)  # compiles, and touches every page
            shmem.barrier_all()
            shmem.reset_prof()
            with shmem.profile():
                for _ in range(calls):
                    kernel(remote, local, peer, blocks=blocks)
        if shmem.my_pe() == 0:
            frame = next(record.name for record in shmem.prof_records() if name in record.name)
            shmem.write_prof_csv(path, {frame: nbytes}, tile_size=nbytes, append=index > 0)
