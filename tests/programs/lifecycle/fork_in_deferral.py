"""A thread forks while the main thread defers signals, a block that the child never leaves."""

import os
import signal
import threading
import warnings

from shmem.system.interrupts import defer_signals


def fork_and_signal_child():
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        signal.raise_signal(signal.SIGUSR1)
        os._exit(0)


warnings.simplefilter("ignore", DeprecationWarning)  # fork in a multi-threaded process
signal.signal(signal.SIGUSR1, lambda *_: print("handled in child", flush=True))
with defer_signals():
    thread = threading.Thread(target=fork_and_signal_child)
    thread.start()
    thread.join()
