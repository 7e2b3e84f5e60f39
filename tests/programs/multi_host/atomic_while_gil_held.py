"""Run a remote atomic on PE 0 while one of its threads waits for the GIL. Usage: DIRECTORY."""

import ctypes
import sys
import threading
import time
from pathlib import Path

import shmem

directory = Path(sys.argv[1])
pe = shmem.my_pe()
data, flag = shmem.zeros(1 << 18, int), shmem.zeros(1, "u8")


def put_until_signaled():
    while not flag[0]:
        shmem.put_signal(data, data, 1, flag, 0, shmem.SIGNAL_SET)


if pe == 0:
    threading.Thread(target=put_until_signaled).start()
    time.sleep(0.1)
    wait = "timeout 10 sh -c 'until [ -d atomic_done ]; do sleep 0.01; done'"
    command = f"cd {directory}; mkdir gil_held; {wait} && mkdir passed"
    ctypes.PyDLL(None).system(command.encode())
    flag[0] = 1
elif pe == 2:
    while not (directory / "gil_held").exists():
        time.sleep(0.01)
    shmem.atomic_inc(flag, 1)
    (directory / "atomic_done").mkdir()
