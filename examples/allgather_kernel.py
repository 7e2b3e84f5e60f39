"""An allgather as a kernel of puts and signals. Run: shmemrun -n 4 examples/allgather_kernel.py

The kernel is captured in a graph. It counts its rounds in memory, so the graph can be replayed.
"""

import numpy as np

import shmem

LENGTH = 1000


@shmem.kernel(writes=("target", "ready", "recv_count", "rounds"))
def allgather(
    block: int,
    n_blocks: int,
    target: np.ndarray,
    source: np.ndarray,
    ready: np.ndarray,
    recv_count: np.ndarray,
    rounds: np.ndarray,
) -> None:
    my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
    rounds[0] += 1
    for pe in range(n_pes):  # this PE is done with the previous round's target
        shmem.signal_op(ready[my_pe : my_pe + 1], rounds[0], shmem.SIGNAL_SET, pe)
    for step in range(n_pes):
        pe = (my_pe + step) % n_pes
        shmem.signal_wait_until(ready[pe : pe + 1], ">=", rounds[0])
        shmem.put_signal(target[my_pe], source, pe, recv_count, 1, shmem.SIGNAL_ADD)
    shmem.signal_wait_until(recv_count, ">=", rounds[0] * n_pes)


my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
target, source = shmem.zeros((n_pes, LENGTH), np.int32), np.zeros(LENGTH, np.int32)
ready, recv_count = shmem.zeros(n_pes, np.uint64), shmem.new_signal()
with shmem.capture() as graph:
    allgather(target, source, ready, recv_count, np.zeros(1, np.int64), blocks=1)

for replay in range(1, 21):
    expected = np.arange(n_pes * LENGTH).reshape(n_pes, LENGTH) * replay
    source[:] = expected[my_pe]
    graph.replay()
    assert np.array_equal(target, expected)

if my_pe == 0:
    print(f"gathered {target.size} elements, {replay} times")
