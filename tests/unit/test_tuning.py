"""The cache topology from sysfs, and the tuning that follows from it."""

from dataclasses import replace

import pytest

from shmem.job.tuning import MIB, NEVER, Tuning
from shmem.system.settings import Settings
from shmem.system.topology import CacheTopology, read_cache_topology


def write_sysfs(root, vendor, last_level_cpus, node_cpus, features=""):
    files = {
        "cpu/modalias": f"cpu:type:x86,ven{vendor}fam0019mod0001:feature:,0000{features}",
        "cpu/online": "0-31",
        "node/node0/cpulist": node_cpus,
    }
    caches = (1, "48K", "0"), (1, "32K", "0"), (2, "2048K", "0"), (3, "32768K", last_level_cpus)
    for index, values in enumerate(caches):
        for name, value in zip(("level", "size", "shared_cpu_list"), values, strict=True):
            files[f"cpu/cpu0/cache/index{index}/{name}"] = value
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("machine", "domain_cpus", "has_core_complexes"),
    [
        (("0000", "0-31", "0-7,16-23"), 16, False),
        (("0002", "0-3,16-19", "0-31"), 8, True),
        (("0002", "0-31", "0-31"), 32, False),
        (("0002", "0-31", "0-31", ",009F"), 32, True),
    ],
)
def test_topology_from_sysfs_has_the_smaller_domain(
    machine, domain_cpus, has_core_complexes, tmp_path
):
    write_sysfs(tmp_path, *machine)
    expected = CacheTopology(2 * MIB, 32 * MIB, domain_cpus, has_core_complexes)
    assert read_cache_topology(str(tmp_path)) == expected


def test_topology_without_sysfs_has_defaults(tmp_path):
    assert read_cache_topology(str(tmp_path)) == CacheTopology()


def test_tuning_follows_caches_and_cores():
    caches = CacheTopology(MIB // 2, 32 * MIB, 8, has_core_complexes=True)
    tuning = Tuning.choose(Settings(), 16, 16, caches)
    assert (tuning.streaming_bytes, tuning.group_members, tuning.run_ahead_calls) == (
        56 * MIB,
        8,
        0,
    )
    assert tuning.remote_streaming_bytes < NEVER
    oversubscribed = Tuning.choose(Settings(), 16, 8, caches)
    assert oversubscribed.run_ahead_calls and oversubscribed.streaming_bytes == 28 * MIB
    assert Tuning.choose(replace(Settings(), streaming_size=5), 16, 16, caches).streaming_bytes == 5


def test_tuning_across_hosts_ignores_this_host():
    tunings = {
        Tuning.choose(Settings(), 4, None, CacheTopology(size, size)) for size in (MIB, 9 * MIB)
    }
    assert len(tunings) == 1
