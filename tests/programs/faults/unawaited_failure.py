"""Print the exit code of multiprocessing children whose stream fails with no waiter."""

import multiprocessing
import os
import sys
import time

import shmem


def raise_later():
    time.sleep(0.1)
    raise KeyError


def run_pe():
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    shmem.init(0, 1)
    shmem.host_call(raise_later, stream=shmem.Stream())
    print("issued")


if __name__ == "__main__":
    for method in ("fork", "forkserver", "spawn"):
        child = multiprocessing.get_context(method).Process(target=run_pe)
        child.start()
        child.join()
        print(method, child.exitcode, flush=True)
