"""Start the job in an exit handler. PE 0 then waits for the finalized PE 1.

Nothing imports `threading` before the exit, so Python never marks the main thread as stopped.
"""

import atexit

import shmem


def wait_for_peer():
    shmem.barrier_all()
    if shmem.my_pe() == 0:
        try:
            shmem.barrier_all()
        except shmem.PeerError as error:
            print(str(error)[:24])


atexit.register(wait_for_peer)
