"""The copy loop.

glibc moves large ranges with `rep movsb`, which on AMD Zen runs at a quarter of its speed when
source and target are aligned differently, as a large NumPy array and a heap array are.
"""

from typing import Any

from shmem.abi.layout import CACHE_LINE, LINE_PAIR
from shmem.native.intrinsics import (
    full_fence,
    get_runtime,
    memmove,
    move_lines,
    prefetch_for_write,
    read_clock,
    stream_lines,
    streaming_fence,
)
from shmem.native.toolchain import export, native

# Below this, glibc uses vectors itself.
_LOOP_BYTES = 2048
# The kinds of store; the first two are also False and True. Those for a peer are cached too, but
# first request the lines, which are likely in its cache.
CACHED_STORES, STREAMING_STORES, PEER_STORES = range(3)
_PREFETCH_BYTES = 1024
# The chunks of a pipeline are shorter. Their reader is faster with one stream.
_STREAM_COUNT, _MIN_INTERLEAVED_BYTES = 4, 33 << 10
_ALIASING_BYTES = 4096  # accesses this far apart conflict in the first-level cache
_PROBE_BYTES, _PROBE_INTERVAL_BYTES = 8 << 10, 512 << 10


def _make_range_copier(copy_line_pair: Any) -> Any:
    """One function with a branch would not do: LLVM merges the stores, and drops their kind."""

    @native
    def copy_range(target: int, source: int, nbytes: int) -> None:
        """Copy a long range as several interleaved ones, which keeps more misses in flight."""
        stride = 0
        if nbytes >= _MIN_INTERLEAVED_BYTES:
            stride = nbytes // (_STREAM_COUNT * LINE_PAIR) * LINE_PAIR
            stride -= 3 * LINE_PAIR if (stride + LINE_PAIR) % _ALIASING_BYTES < 3 * LINE_PAIR else 0
        for offset in range(0, stride, LINE_PAIR):
            for index in range(_STREAM_COUNT):
                copy_line_pair(target + offset + index * stride, source + offset + index * stride)
        for offset in range(_STREAM_COUNT * stride, nbytes, LINE_PAIR):
            copy_line_pair(target + offset, source + offset)

    return copy_range


_move_range, _stream_range = map(_make_range_copier, (move_lines, stream_lines))


@export
def copy_bytes(target: int, source: int, nbytes: int, stores: int) -> int:
    """Copy `nbytes` from `source` to `target`, which may overlap."""
    if nbytes < _LOOP_BYTES or abs(target - source) < nbytes:
        memmove(target, source, nbytes)
        return 0
    start = -target % CACHE_LINE
    stop = nbytes - (nbytes - start) % LINE_PAIR
    memmove(target, source, start)
    if stores == PEER_STORES:
        for offset in range(start, stop, LINE_PAIR):
            if offset + _PREFETCH_BYTES < stop:
                prefetch_for_write(target + offset + _PREFETCH_BYTES)
                prefetch_for_write(target + offset + _PREFETCH_BYTES + CACHE_LINE)
            move_lines(target + offset, source + offset)
    elif stores == STREAMING_STORES:
        _stream_range(target + start, source + start, stop - start)
        streaming_fence()
    else:
        _move_range(target + start, source + start, stop - start)
    memmove(target + stop, source + stop, nbytes - stop)
    return 0


@export
def copy_for_peer(target: int, source: int, nbytes: int) -> int:
    """Copy to memory that another core reads, with the kind of store that has lately been faster.

    Cached stores are slow if that core is in another core complex, and virtual CPUs move.
    """
    runtime, done = get_runtime(), 0
    if runtime.bytes_until_probe <= 0 and 2 * _PROBE_BYTES <= nbytes <= abs(target - source):
        start = read_clock()
        copy_bytes(target, source, _PROBE_BYTES, CACHED_STORES)
        full_fence()
        middle = read_clock()
        copy_bytes(target + _PROBE_BYTES, source + _PROBE_BYTES, _PROBE_BYTES, STREAMING_STORES)
        # The reader gains from cached stores too, so they win unless they are clearly slower.
        vote = 1 if 2 * (middle - start) < 3 * (read_clock() - middle) else -1
        runtime.cached_store_votes = max(min(runtime.cached_store_votes + vote, 2), -1)
        runtime.bytes_until_probe, done = _PROBE_INTERVAL_BYTES, 2 * _PROBE_BYTES
    runtime.bytes_until_probe -= nbytes
    stores = STREAMING_STORES if runtime.cached_store_votes <= 0 else PEER_STORES
    return int(copy_bytes(target + done, source + done, nbytes - done, stores))
