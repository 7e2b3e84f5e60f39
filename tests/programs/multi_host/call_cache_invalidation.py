"""Issue cached calls while another thread clears the call cache by destroying teams."""

import threading
import time

import numpy as np

import shmem

stream, total, done = shmem.Stream(), np.zeros(4), threading.Event()


def destroy_teams():
    while not done.wait(0.0005):
        shmem.Team(shmem.TEAM_WORLD).destroy()


thread = threading.Thread(target=destroy_teams, daemon=True)
shmem.barrier_all()
thread.start()
for index in range(600):
    time.sleep(0.0005 * shmem.my_pe())
    source = np.full(4, float(index))
    shmem.allreduce(total, source, stream=stream)
    shmem.allreduce(total, total, stream=stream)
    stream.synchronize()
    assert (total == 4 * index).all()
done.set()
