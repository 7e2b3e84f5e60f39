"""The heat equation on a periodic Cartesian grid, whose halos are derived datatypes."""

import numpy as np
from mpi4py import MPI

SIZE, STEPS, RATE = 96, 1000, 0.2

dims = MPI.Compute_dims(MPI.COMM_WORLD.Get_size(), 2)
grid = MPI.COMM_WORLD.Create_cart(dims, periods=[True, True])
north, south = grid.Shift(0, 1)
west, east = grid.Shift(1, 1)
row_indices, column_indices = (
    np.array_split(np.arange(SIZE), count)[index]
    for count, index in zip(dims, grid.Get_coords(grid.Get_rank()), strict=True)
)
rows, columns = len(row_indices), len(column_indices)

wave = 2 * np.pi / SIZE
initial = np.outer(np.sin(wave * row_indices), np.sin(wave * column_indices))
field = np.zeros((rows + 2, columns + 2))
interior = field[1:-1, 1:-1]
interior[...] = initial

first, last, west_halo, east_halo = column_types = [
    MPI.DOUBLE.Create_subarray(field.shape, (rows, 1), (1, column)).Commit()
    for column in (1, columns, 0, columns + 1)
]
for step in range(STEPS):
    grid.Sendrecv(field[1], dest=north, recvbuf=field[-1], source=south)
    grid.Sendrecv(field[-2], dest=south, recvbuf=field[0], source=north)
    grid.Sendrecv([field, 1, first], dest=west, recvbuf=[field, 1, east_halo], source=east)
    grid.Sendrecv([field, 1, last], dest=east, recvbuf=[field, 1, west_halo], source=west)
    neighbors = field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:]
    interior += RATE * (neighbors - 4 * interior)
    if step % 10 == 0:
        peak = grid.allreduce(interior.max(), op=MPI.MAX)

# A sine wave keeps its shape, and decays by a known factor.
decay = (1 - 4 * RATE * (1 - np.cos(wave))) ** STEPS
assert np.allclose(interior, decay * initial) and decay <= peak < 1
for datatype in column_types:
    datatype.Free()
grid.Free()
