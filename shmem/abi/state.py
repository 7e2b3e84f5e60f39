"""The process's `RuntimeState`, which every compiled library imports as `STATE_SYMBOL`."""

import ctypes

from shmem.abi.layout import RuntimeState

STATE_SYMBOL = "shmem_runtime_state"
process = RuntimeState(fast_path_blockers=1)
# Daemon threads may wait in compiled code while the interpreter clears its modules.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(process))
