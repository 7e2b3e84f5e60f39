"""Finalize with an undelivered message while its receiver holds the GIL. Usage: DIRECTORY."""

import ctypes
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import shmem
from shmem.job.job import get_active_job

directory = Path(sys.argv[1])
pe = shmem.my_pe()
shmem.barrier()
if pe == 1:  # holds the GIL from the moment that the directory exists
    ctypes.PyDLL(None).system(f"mkdir {directory}/gil_held; sleep 600".encode())
while not (directory / "gil_held").exists():
    time.sleep(0.01)
shmem.send(np.ones(1), 1)
get_active_job().settings = replace(get_active_job().settings, timeout=0.2)
shmem.finalize()
