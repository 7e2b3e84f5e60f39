"""The PE of a shutdown job: `shutdown_program.py OUTPUT_DIRECTORY HANDLER_SECONDS`."""

import os
import signal
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import shmem

output_directory, handler_seconds = Path(sys.argv[1]), float(sys.argv[2])
pe = shmem.my_pe()


def save_checkpoint(*_: object) -> None:
    time.sleep(handler_seconds)
    (output_directory / f"checkpoint{pe}").touch()
    sys.exit(0)


signal.signal(signal.SIGTERM, save_checkpoint)
memory = SharedMemory(create=True, size=1)  # only the resource tracker unlinks it
(output_directory / f"resources{pe}").write_text(f"/dev/shm/{memory.name} /proc/{os.getpid()}")
shmem.barrier_all()
print("ready", flush=True)
while True:
    time.sleep(1)
