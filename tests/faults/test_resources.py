"""Full memory, a small /dev/shm, an oversubscribed machine, a corrupt compile cache, and leaks."""

import gc
import os
import shutil
import threading

import numpy as np
import pytest
from processes import (
    SHMEM_IMPORTS,
    get_output_lines,
    make_job_commands,
    make_mount_prefix,
    run_commands,
    run_job,
    write_program,
)

import shmem
from shmem.jit import loader
from shmem.jit.library import get_core

SMALL_SHM = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
GATHER = """
    ranks = np.zeros(shmem.n_pes(), int)
    shmem.allgather(ranks, np.array([shmem.my_pe()]))
    print(ranks.tolist() == list(range(shmem.n_pes())), "numba" in sys.modules)
"""


def test_job_with_small_dev_shm_allocates_more_than_its_size(tmp_path):
    source = """
        values = shmem.full(80 << 20, shmem.my_pe() + 1, "uint8")
        shmem.allreduce(values, values)
        print(values.min(), values.max(), os.listdir("/dev/shm"))
    """
    assert (
        get_output_lines(run_job(tmp_path, source, 2, True, make_mount_prefix(SMALL_SHM)))
        == ["3 3 []"] * 2
    )


def test_allocation_on_full_tmpfs_raises_heap_error(tmp_path):
    source = """
        from shmem.memory import shm_file
        shm_file.get_free_bytes = lambda _: 1 << 40  # as it was when the job started
        shmem.init(0, 1)
        try:
            shmem.ones(80 << 20, "uint8")
        except shmem.HeapError as error:
            print(*str(error).split()[:3])
        shmem.free(shmem.ones(30 << 20, "uint8"))  # its pages stay committed until they are needed
        print(shmem.ones(40 << 20, "uint8").sum() >> 20)
    """
    results = run_job(tmp_path, source, 1, prefix=make_mount_prefix(SMALL_SHM))
    assert get_output_lines(results) == ["40", f"cannot back {80 << 20}"]


@pytest.mark.pes(3)
@pytest.mark.parametrize(
    "heap, nbytes, message",
    [("1M", 2 << 20, "has 1048576 of 1048576 bytes free"), ("1T", 1 << 40, r"only \d+ bytes of")],
)
def test_allocation_beyond_heap_or_memory_raises_and_job_continues(heap, nbytes, message):
    shmem.init(heap_size=heap)
    with pytest.raises(shmem.HeapError, match=f"cannot allocate {nbytes} bytes.*{message}"):
        shmem.empty(nbytes, "uint8")
    assert shmem.peers(shmem.full(1, shmem.my_pe())).ravel().tolist() == [0, 1, 2]


@pytest.mark.slow
def test_20_concurrent_jobs_succeed(tmp_path):
    get_core()
    path = write_program(tmp_path, GATHER, prelude=SHMEM_IMPORTS)
    jobs = [make_job_commands(path, 2, use_launcher=job % 4 == 0) for job in range(20)]
    results = run_commands([command for job in jobs for command in job])
    assert get_output_lines(results) == ["True False"] * 40


@pytest.mark.parametrize("cache", ["empty", pytest.param("read-only", marks=pytest.mark.slow)])
def test_compile_cache_miss_compiles_each_library_on_one_pe(tmp_path, cache):
    directory, prefix = tmp_path / "cache", ()
    directory.mkdir()
    if cache == "read-only":
        prefix = make_mount_prefix(f"mount -t tmpfs -o ro tmpfs {directory}")
    results = run_job(tmp_path, GATHER, 8, True, prefix, SHMEM_CACHE_DIR=directory, TMPDIR=tmp_path)
    lines = get_output_lines(results)
    assert lines[:5] == ["True False"] * 5 and set(lines[5:]) <= {"True False", "True True"}
    assert lines[7] == "True True"


def test_compile_cache_corrupt_files_are_replaced(tmp_path):
    get_core()
    valid_directory = loader._get_cache_directory()
    directory = tmp_path / "cache" / valid_directory.name
    directory.mkdir(parents=True)
    shutil.copy(valid_directory / "core.o", directory)
    source = """
        for dtype in ("int8", "int16", "int32"):
            values = np.array([5], dtype)
            shmem.allreduce(values, values)
            print(values)
    """
    assert (
        get_output_lines(run_job(tmp_path, source, 2, SHMEM_CACHE_DIR=directory.parent))
        == ["[10]"] * 6
    )
    files = {path: path.read_bytes() for path in directory.iterdir() if path.name != "core.o"}
    corruptions = (
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:99] + data[:98:-1],
    )
    for (path, content), corrupt in zip(files.items(), corruptions, strict=True):
        path.write_bytes(corrupt(content))
    assert (
        get_output_lines(run_job(tmp_path, source, 2, SHMEM_CACHE_DIR=directory.parent))
        == ["[10]"] * 6
    )
    assert {path: path.read_bytes() for path in files} == files


def count_resources():
    with open("/proc/self/maps") as maps:
        heaps = maps.read().count("shmem-heap")
    return threading.active_count(), len(os.listdir("/proc/self/fd")), heaps


def collect_garbage():
    """Collect twice: a stream's finalizer holds its job until the first pass has run it."""
    gc.collect()
    gc.collect()


def run_job_with_all_features(fail):
    shmem.init()
    values, stream = shmem.ones(1000), shmem.Stream()
    team, queue = shmem.TEAM_WORLD.split_strided(), shmem.CommQueue()
    queue.allreduce(values, values, 10, commit=True).wait()
    shmem.allreduce(values, values, team=team, stream=stream)
    stream.synchronize()
    shmem.allreduce(values, values)
    request = shmem.isend(values, shmem.my_pe())
    shmem.recv(np.empty(1000), shmem.my_pe())
    request.wait()
    shmem.put(values, shmem.kernels.add(values, values), shmem.my_pe())
    shmem.barrier_all()
    if fail:
        try:
            shmem.zeros(1 + shmem.my_pe())
        except shmem.MismatchError:
            fail = False
    shmem.finalize()
    assert not fail


@pytest.mark.pes(2)
def test_repeated_jobs_leak_no_resources():
    run_job_with_all_features(False)
    collect_garbage()
    before = count_resources()
    gc.disable()  # a process with many objects rarely collects the oldest generation
    try:
        for iteration in range(40):
            run_job_with_all_features(fail=iteration % 4 == 0)
            threads, descriptors, heaps = count_resources()
            assert threads == before[0] and descriptors <= before[1] + 16 and heaps <= 16 * 3
    finally:
        gc.enable()
    collect_garbage()
    assert count_resources() == before


@pytest.mark.pes(1)
def test_finalize_releases_large_heap_immediately():
    collect_garbage()
    before = count_resources()
    shmem.ones(64 << 20, "uint8")
    shmem.finalize()
    assert count_resources() == before


@pytest.mark.pes(1)
def test_get_unique_id_holds_bounded_descriptors():
    before = count_resources()[1]
    assert len(np.unique([shmem.get_unique_id() for _ in range(300)])) >= 128
    assert count_resources()[1] <= before + 128
