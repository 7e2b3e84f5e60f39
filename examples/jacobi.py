"""Heat on a plate with one hot edge, by Jacobi iteration. Run: shmemrun -n 4 examples/jacobi.py

Each PE owns a band of rows, between two halo rows that its neighbors fill. The whole loop is
compiled, with its puts and its allreduce.
"""

import numba
import numpy as np

import shmem

ROWS_PER_PE, COLUMNS, TOLERANCE = 6, 24, 1e-3


@numba.njit
def solve(old: np.ndarray, new: np.ndarray, change: np.ndarray) -> int:
    my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
    steps = 0
    while True:
        change[0] = 0
        for i in range(1, ROWS_PER_PE + 1):
            for j in range(1, COLUMNS - 1):
                new[i, j] = (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]) / 4
                change[0] = max(change[0], abs(new[i, j] - old[i, j]))
        if my_pe > 0:
            shmem.put(new[-1], new[1], my_pe - 1)
        if my_pe < n_pes - 1:
            shmem.put(new[0], new[-2], my_pe + 1)
        # No PE gets the result before all have put their halos, so this is the barrier too.
        shmem.allreduce(change, change, "max")
        old, new, steps = new, old, steps + 1
        if change[0] < TOLERANCE:
            return steps


grids = shmem.zeros((2, ROWS_PER_PE + 2, COLUMNS))
if shmem.my_pe() == 0:
    grids[:, 0] = 100
steps = solve(grids[0], grids[1], np.zeros(1))

if shmem.my_pe() == 0:
    plate = np.concatenate(shmem.peers(grids)[:, steps % 2, 1:-1])
    expected = np.zeros((len(plate) + 2, COLUMNS))
    expected[0] = 100
    for _ in range(steps):
        vertical = expected[:-2, 1:-1] + expected[2:, 1:-1]
        expected[1:-1, 1:-1] = (vertical + expected[1:-1, :-2] + expected[1:-1, 2:]) / 4
    assert np.array_equal(plate, expected[1:-1])
    print(f"converged in {steps} steps to a mean of {plate.mean():.3f}, as NumPy does alone")
