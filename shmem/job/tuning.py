"""The crossover points between algorithms, and the buffer sizes that follow from them.

Those that compiled code reads are constants in `abi.tuning`.
"""

import zlib
from ctypes import sizeof
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shmem.abi.layout import LINE_PAIR, MAX_LAG, MAX_STAGING_COUNT, WORD, SyncHeader, round_up
from shmem.system.settings import Settings
from shmem.system.topology import CacheTopology

KIB, MIB = 1 << 10, 1 << 20
NEVER = 1 << 60  # a threshold that no size reaches


def _make_field(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Tuning:
    """Sizes are in bytes, and equal on all PEs. None of them changes a result."""

    staging: int = _make_field(2 * KIB, "payload that travels with a synchronisation's flag")
    tile: int = _make_field(256 * KIB, "most that a PE stages per synchronisation")
    chunk: int = _make_field(32 * KIB, "step of a pipeline; twice that from one tile up")
    pipelined: int = _make_field(32 * KIB, "above this, data in one direction is pipelined")
    direct: int = _make_field(4 * KIB, "above this, heap arrays are accessed in place")
    push: int = _make_field(NEVER, "from this block size, PEs write their peers' heap targets")
    broadcast_push: int = _make_field(0, "the same for broadcast")
    reduce_push: int = _make_field(0, "the same for allreduce")
    gather_push: int = _make_field(256 * KIB, "the same for gather")
    sliced: int = _make_field(8 * KIB, "above this, each PE reduces only one slice")
    sliced_total: int = _make_field(16 * KIB, "the same, for the sum over all members")
    streaming_bytes: int = _make_field(8 * MIB, "from this output of all PEs, stores skip caches")
    remote_streaming_bytes: int = _make_field(
        NEVER, "from this block size, stores for another core may skip caches"
    )
    one_way_cma: int = _make_field(4 * MIB, "from this size, two PEs share a kernel copy")
    rooted_cma: int = _make_field(128 * KIB, "from this block size, scatter and gather use one")
    alltoall_cma: int = _make_field(128 * KIB, "from this block size, alltoall uses one")
    exchange_cma: int = _make_field(32 * MIB, "the same for allgather, and alltoall on two PEs")
    message_cma: int = _make_field(4 * MIB, "the same for messages in both directions at once")
    page_reuse: int = _make_field(0, "bytes of messages between two uses of a queue's page")
    run_ahead_calls: int = _make_field(0, "tiny rooted calls that a PE may be ahead of its peers")
    tree_members: int = _make_field(17, "from this team size, PEs synchronise through a tree")
    group_members: int = _make_field(16, "consecutive members under one node of that tree")
    unrolled_members: int = _make_field(32, "above this team size, programs loop over members")

    @classmethod
    def choose(
        cls, settings: Settings, n_pes: int, n_cores: int | None, caches: CacheTopology
    ) -> Tuning:
        """`n_cores` is None if the job spans hosts, whose PEs cannot agree on their machines."""
        caches = caches if n_cores else CacheTopology()
        domain_count = -(-min(n_pes, n_cores or n_pes) // caches.domain_cpus)
        streaming_bytes = settings.streaming_size or domain_count * caches.shared_bytes * 7 // 8
        tuning = cls(
            staging=max(2 * KIB, 4 * WORD * n_pes),  # for alltoallv's counts
            streaming_bytes=streaming_bytes,
            push=streaming_bytes // n_pes**2,
            broadcast_push=streaming_bytes // n_pes,
            reduce_push=streaming_bytes // n_pes,
            group_members=min(max(caches.domain_cpus, 8), 16),
        )
        if n_cores is None or n_pes > n_cores:  # a synchronization costs context switches
            tuning = replace(
                tuning,
                tile=512 * KIB,
                chunk=NEVER,
                direct=32 * KIB,
                sliced=16 * KIB,
                sliced_total=128 * KIB,
                run_ahead_calls=MAX_LAG if n_cores else 0,
            )
        elif caches.has_core_complexes:
            tuning = replace(
                tuning,
                one_way_cma=8 * MIB,
                message_cma=8 * MIB,
                push=min(tuning.push, caches.private_bytes),
                broadcast_push=0,
                page_reuse=caches.private_bytes,
                remote_streaming_bytes=32 * KIB,
            )
        else:  # one cache for all cores, as measured on a Xeon
            push_bytes = 2 * caches.private_bytes
            tuning = replace(
                tuning,
                chunk=16 * KIB if n_pes == 2 else tuning.chunk,
                one_way_cma=64 * KIB,
                broadcast_push=0 if n_pes <= 4 else min(tuning.broadcast_push, push_bytes),
                reduce_push=min(tuning.reduce_push, push_bytes),
                alltoall_cma=32 * KIB,
                exchange_cma=MIB if n_pes <= 4 else tuning.exchange_cma,
            )
        return replace(
            tuning,
            tile=round_up(max(settings.tile_size or tuning.tile, 16 * KIB), LINE_PAIR),
            direct=settings.direct_size or tuning.direct,
            sliced=settings.sliced_size or tuning.sliced,
            sliced_total=NEVER if settings.sliced_size else tuning.sliced_total,
        )

    def describe(self, name: str) -> str:
        """Format the field `name` as a setting would be typed."""
        value = getattr(self, name)
        if value >= NEVER:
            return "never"
        units = (
            f"{value // size}{unit}"
            for size, unit in ((MIB, "MiB"), (KIB, "KiB"))
            if value >= size and not value % size
        )
        return next(units, str(value))

    def get_sliced_threshold(self, n_members: int) -> int:
        return min(self.sliced, self.sliced_total // n_members)

    def get_cma_threshold(self, n_members: int) -> int:
        """Return the minimum block size for CMA in an all-to-all. Staging wins while in cache."""
        if n_members <= 2:
            return self.exchange_cma
        return max(self.alltoall_cma, self.alltoall_cma * 64 // n_members**2)

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(repr(self).encode())

    @cached_property
    def staging_count(self) -> int:
        """The length of the ring. A short one is a little faster, and allows a lag of 1."""
        return MAX_STAGING_COUNT if self.run_ahead_calls else 4

    @cached_property
    def staging_bytes(self) -> int:
        """The stride of the staging buffers. The last line pair of each is a node of the tree."""
        return round_up(sizeof(SyncHeader) + self.staging, LINE_PAIR) + LINE_PAIR

    @cached_property
    def replicated_staging_bytes(self) -> int:
        """The same in a communicator that spans hosts, whose two staging buffers hold tiles."""
        return self.tile + LINE_PAIR

    @cached_property
    def tile_offset(self) -> int:
        return LINE_PAIR + self.staging_count * self.staging_bytes

    @cached_property
    def comm_bytes(self) -> int:
        return self.tile_offset + 3 * self.tile
