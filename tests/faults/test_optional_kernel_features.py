"""Operation without MADV_REMOVE, hole punching or memory.stat."""

import ctypes

import pytest

from shmem.memory import shm_file
from shmem.memory.segment import Segment
from shmem.system import cgroup

SIZE = 32 << 10  # below the smallest default of `ulimit -l`


@pytest.mark.parametrize("can_punch_hole", [True, False])
def test_release_locked_pages_read_as_zeros(can_punch_hole, monkeypatch):
    if not can_punch_hole:
        monkeypatch.setattr(shm_file, "_punch_hole", lambda *_: False)
    segment = Segment.create(1 << 20)
    segment.unlink()
    segment.buffer[: 3 * SIZE] = b"x" * 3 * SIZE
    assert ctypes.CDLL(None).mlock(ctypes.c_void_p(segment.address + SIZE), SIZE) == 0
    used_bytes = segment.get_used_bytes()
    segment.release(SIZE, SIZE)
    assert (segment.get_used_bytes() < used_bytes) == can_punch_hole
    assert segment.buffer[: 3 * SIZE] == b"x" * SIZE + bytes(SIZE) + b"x" * SIZE


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"memory.current": "900\n"}, 100),
        ({"memory.current": "900\n", "memory.stat": "anon 5\n"}, 100),
        ({}, 1000),
    ],
)
def test_memory_limits_missing_counters_count_as_zero(tmp_path, files, expected):
    for name, text in {"memory.max": "1000\n", **files}.items():
        (tmp_path / name).write_text(text)
    assert cgroup.MemoryLimits([str(tmp_path)]).get_available_bytes() == expected
