"""Diffusion by alternating directions, with a distributed transpose between the two sweeps."""

import numpy as np
from mpi4py import MPI

STEPS, RATE = 100, 0.2

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
rows = 256 // size
order = rows * size
received = np.empty((size, rows, rows))


def transpose(slab):
    comm.Alltoall(np.ascontiguousarray(slab.T), received)
    return np.concatenate(received, axis=1)


def diffuse_rows(slab):
    neighbors = np.roll(slab, 1, axis=1)
    neighbors += np.roll(slab, -1, axis=1)
    neighbors *= RATE
    neighbors += (1 - 2 * RATE) * slab
    return neighbors


wave = 2 * np.pi / order
indices = np.arange(order)
initial = np.outer(np.sin(wave * indices[rank * rows :][:rows]), np.cos(3 * wave * indices))
slab = initial
for _ in range(STEPS):
    slab = transpose(diffuse_rows(transpose(diffuse_rows(slab))))

decay = np.prod(1 - 2 * RATE * (1 - np.cos([wave, 3 * wave]))) ** STEPS
assert np.allclose(slab, decay * initial)
