"""Count primes, distributing the work with atomics. Run: shmemrun -n 4 examples/work_queue.py

Later chunks take longer, so each PE takes the next chunk from a counter whenever it is free.
"""

import math

import numpy as np

import shmem

LIMIT, CHUNK = 20_000, 250


def is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


next_start, primes = shmem.zeros(1, np.int64), shmem.zeros(1, np.int64)
while (start := shmem.atomic_fetch_add(next_start, CHUNK, pe=0)) < LIMIT:
    shmem.atomic_add(primes, sum(map(is_prime, range(start, start + CHUNK))), pe=0)
shmem.barrier_all()

if shmem.my_pe() == 0:
    assert primes[0] == sum(map(is_prime, range(LIMIT)))
    print(f"{primes[0]} primes below {LIMIT}")
