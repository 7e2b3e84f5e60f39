"""The memory and CPU limits of this process, under cgroup v1, v2 or neither."""

import os
from functools import lru_cache
from typing import NamedTuple

from shmem.system.linux import parse_kernel_counter, read_kernel_file


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    cache_counters: tuple[bytes, ...]  # in memory.stat; shared memory is not on these lists


_V1_CPU_FILES = "cpu.cfs_quota_us", "cpu.cfs_period_us"
_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", (b"inactive_file ", b"active_file ")),
    _MemoryFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        (b"total_inactive_file ", b"total_active_file "),
    ),
)


def list_directories(controller: str, proc: str = "/proc/self") -> list[str]:
    """Return the directories of this process's cgroup and its ancestors, whose limits all apply."""
    try:
        memberships = read_kernel_file(f"{proc}/cgroup")
    except FileNotFoundError:
        return []
    return _find_directories(controller, proc, memberships)


@lru_cache
def _find_directories(controller: str, proc: str, memberships: bytes) -> list[str]:
    """Parse the mount table, which is long, once per value of `memberships`."""
    paths = {}
    for line in os.fsdecode(memberships).splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    is_v1 = controller in paths
    path = paths.get(controller if is_v1 else "", "/")
    for line in os.fsdecode(read_kernel_file(f"{proc}/mountinfo")).splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if kind != ("cgroup" if is_v1 else "cgroup2"):
            continue
        if is_v1 and controller not in options.split(","):
            continue
        root, mount_point = mount.split()[3:5]
        parts = [part for part in os.path.relpath(path, root).split("/") if part != "."]
        if ".." not in parts:
            return [os.path.join(mount_point, *parts[:depth]) for depth in range(len(parts) + 1)]
    return []


def _read_integers(directory: str, *names: str) -> list[int]:
    """Return the integers in the files `names`, or [] if one is absent or sets no limit."""
    try:
        words = b" ".join(read_kernel_file(f"{directory}/{name}") for name in names).split()
    except FileNotFoundError, PermissionError:
        return []
    return [int(word) for word in words] if all(map(bytes.isdigit, words)) else []


def read_cpu_quota(cgroups: list[str]) -> int | None:
    """Return the CPU quota of `cgroups` in whole cores, at least 1, or None if they have none."""
    quotas = []
    for cgroup in cgroups:
        if values := _read_integers(cgroup, "cpu.max") or _read_integers(cgroup, *_V1_CPU_FILES):
            quota, period = values
            quotas.append(max(1, quota // period))
    return min(quotas, default=None)


class MemoryLimits:
    """Reads the limits once, so that a query reads only the cgroups that have one."""

    def __init__(self, cgroups: list[str]) -> None:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._limits = [
            (cgroup, files, limit)
            for cgroup in cgroups
            for files in _MEMORY_FILES
            for limit in _read_integers(cgroup, files.limit)
            if limit < installed
        ]

    def get_available_bytes(self) -> int:
        """Return the bytes usable without swapping or an OOM kill. File cache counts as free."""
        available = parse_kernel_counter(read_kernel_file("/proc/meminfo"), b"MemAvailable:") * 1024
        for cgroup, files, limit in self._limits:
            headroom = limit - sum(_read_integers(cgroup, files.usage))
            if headroom < available:
                available = min(available, headroom + _read_file_cache_bytes(cgroup, files))
        return max(available, 0)


def _read_file_cache_bytes(cgroup: str, files: _MemoryFiles) -> int:
    """Return 0 if the kernel, as under gVisor, has no memory.stat or omits the counters."""
    try:
        counters = read_kernel_file(f"{cgroup}/memory.stat")
        return sum(parse_kernel_counter(counters, name) for name in files.cache_counters)
    except OSError, ValueError:
        return 0
