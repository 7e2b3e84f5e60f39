"""The compiled copy loop."""

import ctypes

import numpy as np

from shmem.jit import library, loader
from shmem.jit.library import get_core
from shmem.native import memcpy, toolchain


def test_copy_bytes_with_any_stores_size_and_alignment_copies_only_its_range():
    copy_bytes = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(get_core().address("copy_bytes"))
    rng = np.random.default_rng(0)
    source = rng.integers(1, 256, 300_000, "uint8")
    sizes = [0, 2047, 2048, 33 << 10, 48 << 10, 64 << 10, *rng.integers(200_000, size=20)]
    for stores in (memcpy.CACHED_STORES, memcpy.STREAMING_STORES, memcpy.PEER_STORES):
        for size in sizes:
            start, offset = rng.integers(200, size=2)
            target, expected = np.zeros((2, source.size), "uint8")
            expected[start : start + size] = source[offset : offset + size]
            copy_bytes(target[start:].ctypes.data, source[offset:].ctypes.data, size, stores)
            assert np.array_equal(target, expected), (stores, size)


def test_optimized_copy_bytes_keeps_non_temporal_stores_and_counts_in_registers():
    module = toolchain.build_module(["shmem_copy_bytes"], ())
    loader.compile_module(module, ["shmem_copy_bytes"], library.LLVM_PASSES)
    assert str(module).count("!nontemporal") > memcpy._STREAM_COUNT
    assert "alloca" not in str(module)  # a loop counter in memory halves a short loop's speed
