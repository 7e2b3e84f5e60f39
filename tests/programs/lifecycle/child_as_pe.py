"""The parent is PE 0 and exits while its child, PE 1, waits in a barrier."""

import multiprocessing

import shmem


def wait_for_parent(address):
    shmem.init(1, 2, address)
    try:
        shmem.barrier_all()
    except shmem.PeerError as error:
        print(str(error)[:24])


if __name__ == "__main__":
    address = shmem.get_unique_id()
    multiprocessing.Process(target=wait_for_parent, args=[address]).start()
    shmem.init(0, 2, address)
