"""`shmemrun --info`: the settings and resources of this host."""

import os
import platform
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from importlib.metadata import version

from rich.console import Console
from rich.table import Table
from rich.text import Text

import shmem
from shmem.job.tuning import Tuning
from shmem.launcher.rendezvous import count_usable_cores
from shmem.memory.shm_file import SHM_DIRECTORY
from shmem.system import cgroup, linux
from shmem.system.settings import MAX_PES, describe_settings, load_settings
from shmem.system.topology import read_cache_topology


def _format_mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


def _describe_shared_memory() -> str:
    if not os.access(SHM_DIRECTORY, os.W_OK):
        return f"{SHM_DIRECTORY} is not writable, so heaps use a memfd"
    usage = shutil.disk_usage(SHM_DIRECTORY)
    return f"{SHM_DIRECTORY}, {_format_mib(usage.free)} free of {_format_mib(usage.total)}"


def _describe_compile_cache() -> str:
    directory = load_settings().cache_dir
    existing_ancestor = next(filter(os.path.exists, (directory, *directory.parents)))
    if not os.access(existing_ancestor, os.W_OK):
        return f"{directory} is not writable, so new code goes to the temporary directory"
    sizes = [path.stat().st_size for path in directory.rglob("*") if path.is_file()]
    return f"{directory}, {len(sizes)} files, {_format_mib(sum(sizes))}"


def _describe_caches() -> str:
    caches = read_cache_topology()
    text = (
        f"{_format_mib(caches.private_bytes)} per core, {_format_mib(caches.shared_bytes)} "
        f"per group of {caches.domain_cpus} CPUs"
    )
    return (
        f"{text}; cores may be on different AMD core complexes"
        if caches.has_core_complexes
        else text
    )


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    print()
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _print_tuning() -> None:
    """Print what a job would choose with one PE per core, and with twice as many."""
    n_cores = count_usable_cores()
    pe_counts = [min(n_pes, MAX_PES) for n_pes in (n_cores, 2 * n_cores)]
    tunings = [Tuning.choose(load_settings(), n, n_cores, read_cache_topology()) for n in pe_counts]
    rows = [
        (each.name, *(tuning.describe(each.name) for tuning in tunings), each.metadata["meaning"])
        for each in fields(Tuning)
    ]
    _print_table(("Tuning", *(f"{n_pes} PEs" for n_pes in pe_counts), "Meaning"), rows)


def print_info() -> None:
    available_bytes = cgroup.MemoryLimits(cgroup.list_directories("memory")).get_available_bytes()
    print(f"shmem {shmem.__version__}, NumPy {version('numpy')}, Numba {version('numba')}")
    print(f"Python: {platform.python_version()}, {sys.executable}")
    print(f"Cores: {count_usable_cores()} usable, of CPUs {linux.get_usable_cpus()}")
    print(f"Memory: {_format_mib(available_bytes)} available")
    print(f"Shared memory: {_describe_shared_memory()}")
    print(f"Compile cache: {_describe_compile_cache()}")
    print(f"Caches: {_describe_caches()}")
    _print_table(("Setting", "Value", "Default", "Meaning"), describe_settings())
    _print_tuning()
