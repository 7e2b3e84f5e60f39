"""Pass a token around a ring, with put_signal. Run: shmemrun -n 4 examples/ring.py"""

import numpy as np

import shmem

LAPS = 10

my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
token, recv_count = shmem.zeros(1, np.int64), shmem.new_signal()


def forward_token() -> None:
    shmem.put_signal(token, token + my_pe + 1, (my_pe + 1) % n_pes, recv_count, 1, shmem.SIGNAL_ADD)


for lap in range(1, LAPS + 1):
    if my_pe == 0:
        forward_token()
    shmem.signal_wait_until(recv_count, ">=", lap)
    if my_pe != 0:
        forward_token()

if my_pe == 0:
    assert token[0] == LAPS * n_pes * (n_pes + 1) // 2
    print(f"the token is {token[0]} after {LAPS} laps of {n_pes} PEs")
