import os
import subprocess
import sys

import pytest

from shmem.memory.segment import Segment
from shmem.system import cgroup
from shmem.system.errors import BootstrapError

MIB = 1 << 20
IMPORT = "import os; from shmem.memory.segment import Segment\n"


def run_python(code, *prefix):
    command = [*prefix, sys.executable, "-c", IMPORT + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


def test_segment_view_after_close_sees_released_pages_as_zeros():
    first = Segment.create(3 * MIB)
    second = Segment.attach(first.path, 3 * MIB)
    first.reserve(0, MIB)
    status = os.stat(first.path)
    first.unlink()
    assert status.st_mode & 0o777 == 0o600 and status.st_blocks * 512 >= MIB
    assert first.address % (2 * MIB) == second.address % (2 * MIB) == 0
    first.buffer[:MIB] = b"x" * MIB
    first.release(1, MIB - 2)
    view = second.buffer
    first.close()
    del first, second
    assert bytes([view[1], view[MIB // 2], view[MIB - 2]]) == b"x\0x"


def test_segment_attach_unrelated_file_raises(tmp_path):
    with pytest.raises(BootstrapError, match="not a heap"):
        Segment.attach(str(tmp_path / "file"), MIB)


def test_segment_create_unlinks_only_stale_files():
    live = Segment.create(MIB)
    abandoned = run_python(
        "s = Segment.create(4096); print(s.path, flush=True); os.kill(os.getpid(), 9)"
    )
    Segment.create(MIB).unlink()
    survived = os.path.exists(live.path)
    live.unlink()
    assert survived and abandoned.stdout and not os.path.exists(abandoned.stdout.strip())


def test_segment_small_tmpfs_uses_memfd_or_raises():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ("unshare", "-m", "sh", "-c", mount, "sh")
    if subprocess.run([*prefix, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs the right to mount")
    result = run_python(
        "big = Segment.create(1 << 30); big.reserve(0, 80 << 20); big.buffer[79 << 20] = 5\n"
        "print(Segment.attach(big.path, 1 << 30).buffer[79 << 20], os.listdir('/dev/shm'))\n"
        "small = Segment.create(40 << 20); open('/dev/shm/other', 'wb').write(bytes(40 << 20))\n"
        "try: small.reserve(0, 40 << 20)\n"
        "except Exception as error: print(type(error).__name__, small.get_available_bytes() >> 20)",
        *prefix,
    )
    assert (result.stdout, result.stderr) == ("5 []\nHeapError 24\n", "")


def test_cgroup_parent_limits_apply(tmp_path):
    files = {
        "cgroup": "0::/job\n",
        "mountinfo": f"1 1 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw\n",
        "cpu.max": "250000 100000\n",
        "memory.max": "1000\n",
        "memory.current": "900\n",
        "memory.stat": "inactive_file 30\nactive_file 4\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    groups = cgroup.list_directories("memory", str(tmp_path))
    assert cgroup.read_cpu_quota(groups) == 2
    assert cgroup.MemoryLimits(groups).get_available_bytes() == 134
