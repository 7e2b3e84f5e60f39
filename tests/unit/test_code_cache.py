"""Which process builds a missing file of the compile cache."""

import signal
import sys
import threading

import pytest
from processes import read_line, start_process, write_program

from shmem.jit import object_cache

LOCK_TIMEOUT = 0.3
HOLDER = """
    import pathlib
    from shmem.jit.object_cache import read_or_build

    def build():
        signals = []
        signal.signal(signal.SIGUSR1, lambda *_: signals.append(True))
        print("building", flush=True)
        while not signals:
            pass
        return b"holder"

    read_or_build(pathlib.Path(sys.argv[1]), build)
"""


@pytest.mark.parametrize(
    "number, expected",
    [(signal.SIGCONT, b"holder"), (signal.SIGSTOP, b"waiter"), (signal.SIGKILL, b"waiter")],
)
def test_cache_lock_waits_only_while_holder_runs(tmp_path, monkeypatch, number, expected):
    monkeypatch.setattr(object_cache, "_LOCK_TIMEOUT_SECONDS", LOCK_TIMEOUT)
    path = tmp_path / "library.o"
    with start_process([sys.executable, write_program(tmp_path, HOLDER), path]) as holder:
        assert read_line(holder) == "building"
        holder.send_signal(number)
        timer = threading.Timer(3 * LOCK_TIMEOUT, holder.send_signal, [signal.SIGUSR1])
        timer.start()
        code = object_cache.read_or_build(path, lambda: b"waiter")
        timer.cancel()
        timer.join()
    assert code == object_cache.read_or_build(path, lambda: b"rebuilt") == expected
