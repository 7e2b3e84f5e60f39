"""Reference results, array layouts and execution modes for the tests of collectives."""

from dataclasses import replace
from functools import cache, reduce

import numpy as np

import shmem
from shmem import dispatch
from shmem.collectives.algorithms import registry
from shmem.job.lifecycle import get_current_job
from shmem.job.tuning import Tuning

COLLECTIVES = {
    collective.name: collective
    for collective in vars(registry).values()
    if isinstance(collective, registry.Collective) and collective is not registry.BARRIER
}
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
MODES = ["first", "cached", "stream", "graph"]
LAYOUTS = ["contiguous", "strided", "reversed", "transposed"]
POISON = 0xA5


def expected_target(name, sources, rank, root, combine, identity=None):
    """Return the flat target of `rank` for the flat `sources`; empty if `rank` has no target."""
    size = len(sources)
    if name in ("gather", "reduce_to") and rank != root:
        return sources[0][:0]
    if name in ("allgather", "gather"):
        return np.concatenate(sources)
    if name == "broadcast":
        return sources[root]
    if name == "scatter":
        return np.split(sources[root], size)[rank]
    if name in ("alltoall", "reduce_scatter"):
        blocks = [np.split(source, size)[rank] for source in sources]
        return np.concatenate(blocks) if name == "alltoall" else combine(blocks)
    last = {"allreduce": size, "reduce_to": size, "scan": rank + 1, "exclusive scan": rank}[name]
    return combine(sources[:last]) if last else np.full_like(sources[0], identity)


def reduce_in_order(sources, op):
    """Reduce `sources` in order, accumulating half-precision types in float32."""
    dtype = sources[0].dtype
    if op == "avg" and dtype.kind in "iu":
        return (sum(source.astype(object) for source in sources) // len(sources)).astype(dtype)
    if dtype.name in ("float16", "bfloat16"):
        sources = [source.astype(np.float32) for source in sources]
    with np.errstate(all="ignore"):
        result = reduce(UFUNCS[op], sources)
        return (result / len(sources) if op == "avg" else result).astype(dtype)


@cache
def _make_noise(dtype, count):
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return rng.random(count) < 0.6
    if dtype.kind == "c":
        return (rng.standard_normal(count) + 1j * rng.standard_normal(count)).astype(dtype)
    if dtype.kind == "f" or dtype.name == "bfloat16":
        return rng.standard_normal(count).astype(dtype)
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)


def make_values(dtype, count, pe, salt=0):
    """Return read-only, reproducible data that differs by element, `pe` and `salt`."""
    noise = _make_noise(np.dtype(dtype), 1 << int(count + 4096).bit_length())
    return noise[(pe * 257 + salt * 17) % 4096 :][:count]


def get_tuning():
    return get_current_job().tuning


def use_small_tuning(monkeypatch):
    """Make small arrays use every protocol and several tiles. Call before the job starts."""
    for name, size in (("TILE", "16K"), ("DIRECT", "512"), ("SLICED", "1024")):
        monkeypatch.setenv(f"SHMEM_{name}_SIZE", size)
    assert get_tuning().direct == 512


def override_tuning(monkeypatch, **fields):
    """Replace fields of the tuning, whatever this machine is. Call before the job starts."""
    choose = Tuning.choose
    monkeypatch.setattr(Tuning, "choose", lambda *arguments: replace(choose(*arguments), **fields))
    assert all(getattr(get_tuning(), name) == value for name, value in fields.items())


# Small sizes and teams then use what otherwise needs large ones, or one PE per core.
LARGE_JOB_TUNING = frozendict(
    dict.fromkeys(("one_way_cma", "rooted_cma", "exchange_cma"), 30_000),
    tile=16384,
    direct=512,
    sliced=1024,
    chunk=1024,
    pipelined=1024,
    push=1500,
    broadcast_push=1500,
    reduce_push=8192,
    remote_streaming_bytes=8192,
    alltoall_cma=4096,
    tree_members=2,
    group_members=2,
    unrolled_members=2,
)


def make_view(memory, dtype, shape, layout):
    """Return a view at the start of `memory` that spans at most twice its own size."""
    count = int(np.prod(shape))
    flat = memory[: 2 * count * np.dtype(dtype).itemsize].view(dtype)
    if layout == "strided":
        return flat[::2].reshape(shape)
    if layout == "reversed":
        return flat[:count][::-1].reshape(shape)
    if layout == "transposed":
        if np.ndim(shape) == 0:
            rows = next((rows for rows in (5, 3, 2) if count % rows == 0), 1)
            shape = (rows, count // rows)
        return flat[:count].reshape(shape[::-1]).T
    return flat[:count].reshape(shape)


def fill_array(array, flat):
    """Write `flat` to the first elements of `array`, in logical order."""
    if array.size == flat.size:
        array[...] = flat.reshape(array.shape)
    else:
        array.flat[: flat.size] = flat


def make_runners(mode, call):
    """Yield functions that each perform `call(**options)` once and return its result."""
    if mode == "stream":

        def run_on_stream():
            with shmem.Stream() as stream:
                return call(stream=stream)

        yield run_on_stream
    elif mode == "graph":
        with shmem.capture() as graph:
            result = call()
        with graph:
            for _ in range(2):
                yield lambda: graph.replay() or result
    else:
        if mode == "first":
            dispatch.clear_cache()
        for _ in range(1 + (mode == "cached")):
            yield call
