"""Start PEs with multiprocessing; PE 1 returns or raises. Usage: START_METHOD."""

import multiprocessing
import os
import sys
import time

import shmem


def run_pe(pe, address, fails):
    shmem.init(pe, 2, address)
    values = shmem.full(1, pe)
    if pe == 1:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        return fails and 1 / 0
    try:
        time.sleep(0.5)
        print(shmem.ptr(values, 1))
        shmem.barrier_all()
    except shmem.PeerError as error:
        print(*str(error).split()[:5])


if __name__ == "__main__":
    for fails in (False, True):
        address, context = shmem.get_unique_id(), multiprocessing.get_context(sys.argv[1])
        pes = [context.Process(target=run_pe, args=(pe, address, fails)) for pe in (0, 1)]
        [pe.start() for pe in pes], [pe.join() for pe in pes]
