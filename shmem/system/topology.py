"""The caches of this host, from sysfs."""

import itertools
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from shmem.system.linux import read_kernel_file
from shmem.system.settings import parse_size

_AMD_VENDOR, _HYPERVISOR_FEATURE = "ven0002", ",009F"  # in the x86 modalias


class CacheTopology(NamedTuple):
    """The defaults serve where sysfs describes no caches, and jobs whose hosts may differ."""

    private_bytes: int = 1 << 20  # the second-level cache of one core
    shared_bytes: int = 32 << 20  # one last-level cache
    domain_cpus: int = 16  # CPUs that share both a last-level cache and a NUMA node
    # Whether two cores may be on different AMD core complexes. Between those, a cache line moves
    # faster through memory than from cache to cache. A virtual machine does not show them.
    has_core_complexes: bool = False


def _count_cpus(cpu_list: str) -> int:
    """Return the number of CPUs in a list such as `0-3,8`."""
    bounds = (part.split("-") for part in cpu_list.split(","))
    return sum(int(each[-1]) - int(each[0]) + 1 for each in bounds)


@cache
def read_cache_topology(root: str = "/sys/devices/system") -> CacheTopology:
    """Describe CPU 0, so that the result is equal in all processes whatever their affinity."""

    def read_text(path: str) -> str:
        return read_kernel_file(f"{root}/{path}").decode().strip()

    topology, levels = CacheTopology(), {}
    with suppress(OSError, ValueError):
        for index in itertools.count():
            level, size, cpus = (
                read_text(f"cpu/cpu0/cache/index{index}/{name}")
                for name in ("level", "size", "shared_cpu_list")
            )
            levels[int(level)] = parse_size(size), _count_cpus(cpus)
    if 2 not in levels:
        return topology
    shared_bytes, domain_cpus = levels[max(levels)]
    with suppress(OSError, ValueError):
        domain_cpus = min(domain_cpus, _count_cpus(read_text("node/node0/cpulist")))
    has_core_complexes = False
    with suppress(OSError, ValueError):
        alias, cpu_count = read_text("cpu/modalias"), _count_cpus(read_text("cpu/online"))
        may_span_caches = domain_cpus < cpu_count or _HYPERVISOR_FEATURE in alias
        has_core_complexes = _AMD_VENDOR in alias and may_span_caches
    return CacheTopology(levels[2][0], shared_bytes, domain_cpus, has_core_complexes)
