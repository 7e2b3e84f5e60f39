"""Print the exit status of children that exit, call shmem or raise; then use the job."""

import multiprocessing
import os
import sys
import time

import shmem


def call_barrier():
    try:
        shmem.barrier_all()
    except shmem.ShmemError:
        sys.exit(7)


if __name__ == "__main__":
    values, stream = shmem.full(4, shmem.my_pe() + 1), shmem.Stream()
    shmem.barrier_all()
    with shmem.CommQueue():
        shmem.host_call(time.sleep, 0.2, stream=stream)
        for exit_function in (sys.exit, call_barrier, lambda: 1 / 0):
            if (child := os.fork()) == 0:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
                exit_function()
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end=" ", flush=True)
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=call_barrier)
        child.start()
        child.join()
        print(child.exitcode, end=" ", flush=True)
    shmem.allreduce(values, values)
    print(values)
