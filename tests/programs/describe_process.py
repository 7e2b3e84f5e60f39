"""Print the interpreter state, to compare a forked PE with a new interpreter."""

import faulthandler
import gc
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import shmem  # noqa: F401  makes the program eligible for the fork server

forked = b"forkserver" in Path("/proc/self/environ").read_bytes()
pe = int(os.environ["RANK"])


def describe_stream(s):
    return (repr(s), repr(s.buffer), s.errors, s.line_buffering, s.write_through, s.seekable())


varying = ("MASTER_PORT", "SHMEM_ADDRESS", "SHMEM_JOB_ID", "SHMEM_LAUNCHER", "SHMEMRUN_REPORT")
varying += ("SHMEMRUN_PAUSE", "SHMEMRUN_TERMINAL")
status = [
    line
    for line in Path("/proc/self/status").read_text().splitlines()
    if line.startswith(("SigBlk", "SigIgn"))
]
shared_state = dict(
    pe=pe,
    argv=sys.argv,
    orig_argv=sys.orig_argv,
    path=vars(sys)["path"],
    cwd=os.getcwd(),
    main=[__name__, globals().get("__file__"), __spec__ and __spec__.name, list(globals())],
    caller=sys._getframe().f_back and sys._getframe().f_back.f_code.co_name,
    environment={name: name in varying or text for name, text in os.environ.items()},
    inherited=subprocess.getoutput("echo $RANK ${PYTHONPATH-unset}"),
    streams=[describe_stream(s) for s in (sys.stdin, sys.__stdin__, sys.stdout, sys.stderr)],
    input=sys.stdin.read(),
    fds=sorted(os.listdir("/proc/self/fd")),
    signals=status,
    handlers=[str(signal.getsignal(number)) for number in range(1, 32)],
    switches=[faulthandler.is_enabled(), gc.isenabled()],
    cpus=sorted(os.sched_getaffinity(0)),
    thread=threading.main_thread().native_id - os.getpid(),
    site=getattr(sys.modules.get("sitecustomize"), "__file__", None),
    site_ran_here=getattr(sys, "site_pid", 0) == os.getpid(),
)
unique_state = [
    random.random(),
    np.random.random(),
    multiprocessing.current_process().authkey.hex(),
]
print(json.dumps([pe, forked, shared_state, unique_state]))
