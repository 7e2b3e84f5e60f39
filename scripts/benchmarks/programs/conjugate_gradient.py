"""Conjugate gradients on a tridiagonal system, with non-blocking halos and scalar reductions."""

import numpy as np
from mpi4py import MPI

LOCAL_SIZE, DIAGONAL = 1000, 2.0002

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
left = rank - 1 if rank > 0 else MPI.PROC_NULL
right = rank + 1 if rank < size - 1 else MPI.PROC_NULL
padded = np.zeros(LOCAL_SIZE + 2)


def apply_matrix(vector):
    padded[1:-1] = vector
    requests = [
        comm.Irecv(padded[:1], source=left, tag=1),
        comm.Irecv(padded[-1:], source=right, tag=2),
        comm.Isend(vector[:1], dest=left, tag=2),
        comm.Isend(vector[-1:], dest=right, tag=1),
    ]
    product = DIAGONAL * vector
    MPI.Request.Waitall(requests)
    return product - padded[:-2] - padded[2:]


def dot(a, b):
    return comm.allreduce(float(a @ b), op=MPI.SUM)


expected = np.random.default_rng(rank).normal(size=LOCAL_SIZE)
residual = apply_matrix(expected)
solution, direction = np.zeros(LOCAL_SIZE), residual.copy()
norm = dot(residual, residual)
for _ in range(LOCAL_SIZE * size):
    product = apply_matrix(direction)
    step = norm / dot(direction, product)
    solution += step * direction
    residual -= step * product
    norm, previous_norm = dot(residual, residual), norm
    if norm < 1e-16:
        break
    direction = residual + norm / previous_norm * direction

assert np.allclose(solution, expected, atol=1e-4)
