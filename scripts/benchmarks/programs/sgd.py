"""Data-parallel training of a linear layer, which averages the gradients at every step."""

import numpy as np
from mpi4py import MPI

INPUTS, OUTPUTS, BATCH_SIZE, STEPS = 64, 1024, 4, 600

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
random = np.random.default_rng(rank)

teacher = np.empty((INPUTS, OUTPUTS), np.float32)
if rank == 0:
    teacher[...] = random.normal(size=teacher.shape)
comm.Bcast(teacher, root=0)

weights = np.zeros_like(teacher)
learning_rate = 0.5 / INPUTS / size
for step in range(STEPS):
    inputs = random.standard_normal((BATCH_SIZE, INPUTS), np.float32)
    errors = inputs @ weights - inputs @ teacher
    gradient = inputs.T @ (learning_rate * errors)
    comm.Allreduce(MPI.IN_PLACE, gradient, op=MPI.SUM)
    weights -= gradient
    if step % 20 == 0:
        loss = comm.allreduce(float(np.mean(errors**2))) / size

assert np.allclose(weights, teacher, atol=1e-2) and loss < 1e-3
