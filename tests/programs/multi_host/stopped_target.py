"""Access a stopped PE until a timeout or an interrupt. Usage: DIRECTORY {timeout,interrupt}."""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import shmem
from shmem.job.job import get_active_job

directory = Path(sys.argv[1])
pe = shmem.my_pe()
element = shmem.zeros(1, int)
if pe == 1:
    os.system(f"kill -STOP {os.getpid()}; mkdir {directory}/stopped")
while not (directory / "stopped").exists():
    time.sleep(0.01)
if sys.argv[2] == "timeout":
    get_active_job().settings = replace(get_active_job().settings, timeout=0.2)
else:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
while True:
    shmem.atomic_inc(element, 1)
