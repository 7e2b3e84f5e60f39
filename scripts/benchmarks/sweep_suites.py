"""Every feature and interface on untuned inputs. No case may be slower than a peer."""

from collections.abc import Sequence
from typing import Any

from shmem.bench.library import MEMORY_KINDS

from .backends.data import NUMBER_TYPES, OTHER_TYPES
from .measurement import SHMEM, Measurement
from .suite_types import GridSuite, PairSuite, Suite
from .targets import BOUND_TOLERANCE, require_each

REDUCING = ("allreduce", "reduce_scatter")
MOVING = ("allgather", "alltoall", "alltoallv", "broadcast")
OTHERS = ("gather", "scatter", "reduce_to", "scan", "barrier")
COMMON = ("allreduce", "allgather", "alltoall", "broadcast")
OBJECT_OPERATIONS = [f"{name}_object" for name in (*COMMON[1:], "gather", "scatter", "send")]

TINY, SMALL, MEDIUM, LARGE, HUGE = 100, 5_000, 23_000, 777_000, 41_000_000
THREE_SIZES = (TINY, MEDIUM, LARGE)


def _make_suite(
    name: str,
    title: str,
    workload: str,
    operations: Sequence[str],
    sizes: Sequence[int],
    pes: Sequence[int] = (2,),
    min_ratio: float = 1,
    **options: Any,
) -> GridSuite:
    target = require_each(None, min_ratio, BOUND_TOLERANCE if options.get("has_bound") else 0)
    return GridSuite(name, title, operations, sizes, pes, [target], workload, **options)


def expand_operations(operations: Sequence[str], *details: str) -> list[str]:
    return [f"{operation}/{detail}" for operation in operations for detail in details]


_TYPES_AND_OPERATORS = [
    *expand_operations(["allreduce"], *NUMBER_TYPES),
    *expand_operations(["allreduce/float32"], "prod", "max", "min", "avg"),
    *expand_operations(["allreduce/int32"], "and", "or", "xor", "avg"),
    *expand_operations(["allreduce"], "int8/max", "int64/prod", "bfloat16/max", "complex64/prod"),
    *expand_operations(["allgather"], "bfloat16", *OTHER_TYPES),
]

_GROWTH_MEASUREMENTS = [
    Measurement(SHMEM, "growth", 2, operation, size, memory)
    for name, quantities, size, memories in (
        ("allreduce", ["time"], 20_000_000, MEMORY_KINDS),
        ("allocations", ["make", "free"], 1_000, ["heap"]),
        ("graph", ["capture", "first-replay", "replay"], 1_000, MEMORY_KINDS),
        ("stream", ["time"], 1_000, ["heap"]),
    )
    for memory in memories
    for operation in expand_operations([name], *quantities, "memory")
]

_COMMAND_MEASUREMENTS = [
    Measurement(SHMEM, "collective", 2, operation, size, memory)
    for operation, size in (("allreduce", TINY), ("allgather", LARGE))
    for memory in MEMORY_KINDS
]

SWEEP_SUITES: list[Suite] = [
    _make_suite(
        "odd-sizes",
        "Every collective at odd sizes",
        "collective",
        (*REDUCING, *MOVING, *OTHERS, "collect", "sendrecv"),
        (1, 37, SMALL, MEDIUM, LARGE),
        has_bound=True,
    ),
    _make_suite(
        "huge",
        "Collectives of 41 MB and 256 MiB",
        "collective",
        (*COMMON, "reduce_scatter", "gather", "scan", "sendrecv"),
        [HUGE],
        has_bound=True,
        size_overrides=dict.fromkeys(("allreduce", "allgather", "broadcast"), (HUGE, 2**28)),
    ),
    _make_suite(
        "requests",
        "isend and irecv",
        "requests",
        ["sendrecv"],
        (37, MEDIUM, LARGE),
        min_ratio=1.5,
        has_bound=True,
    ),
    _make_suite(
        "objects",
        "Pickled objects",
        "objects",
        OBJECT_OPERATIONS,
        (TINY, SMALL, 70_000, 1_000_000),
        min_ratio=1.5,
        memories=["ordinary"],
    ),
    _make_suite(
        "changing", "Another size at every call", "changing", COMMON, (1_000, MEDIUM, LARGE)
    ),
    _make_suite(
        "fresh", "New arrays at every call", "fresh", COMMON[:3], THREE_SIZES, memories=["ordinary"]
    ),
    _make_suite(
        "views",
        "Strided and transposed views",
        "views",
        expand_operations(COMMON[:2], "strided", "transposed"),
        (1_000, MEDIUM, LARGE),
    ),
    _make_suite(
        "in-place", "Collectives in place", "in_place", (*REDUCING, "allgather"), THREE_SIZES
    ),
    _make_suite("size", "A part of the arrays, by `size=`", "given_size", COMMON, (TINY, LARGE)),
    _make_suite("types", "Types and operators", "collective", _TYPES_AND_OPERATORS, (1_000, LARGE)),
    _make_suite(
        "sub-teams",
        "Teams of two PEs",
        "sub_team",
        ("allreduce", "allgather", "barrier"),
        (TINY, LARGE),
        pes=[2, 4],
    ),
    _make_suite(
        "3-4-pes",
        "Collectives on 3 and 4 PEs",
        "collective",
        (*COMMON, "scatter", "reduce_to", "sendrecv", "barrier"),
        THREE_SIZES,
        pes=[3, 4],
        has_bound=True,
    ),
    _make_suite(
        "32-pes",
        "Collectives on 32 PEs",
        "collective",
        (*COMMON, "barrier"),
        (TINY, MEDIUM),
        pes=[32],
        size_overrides={"allreduce": THREE_SIZES},
    ),
    _make_suite(
        "stream",
        "Streams against non-blocking collectives, per call",
        "stream",
        ("allreduce/x1", "allreduce/x8", "allgather/x8"),
        THREE_SIZES,
    ),
    _make_suite(
        "restart",
        "A restarted prepared round against a persistent request",
        "restart",
        ("allreduce/x1", "allreduce/x8"),
        [TINY],
        peer_workload="prepared",
        min_ratio=2,
    ),
    _make_suite(
        "prepared",
        "Prepared handles against persistent collectives, per round",
        "prepared",
        ("allreduce/x1", "allreduce/x8", "reduce_scatter/x8"),
        THREE_SIZES,
    ),
    _make_suite(
        "replay",
        "A replayed graph of one collective",
        "replay",
        COMMON,
        (MEDIUM, LARGE),
        peer_workload="collective",
        has_bound=True,
        size_overrides={"allreduce": (MEDIUM, LARGE, HUGE)},
    ),
    _make_suite(
        "compiled",
        "Collectives in compiled code",
        "compiled_collective",
        ("allreduce", "allgather", "barrier"),
        (TINY, LARGE),
        peer_workload="collective",
    ),
    _make_suite(
        "compiled-one-sided",
        "Puts, gets and atomics in compiled code",
        "compiled_one_sided",
        ("put", "get", "atomic_add", "atomic_fetch_add"),
        [8],
        peer_workload="one_sided",
        peers=["shmem4py"],
        size_overrides=dict.fromkeys(("put", "get"), (8, SMALL, LARGE)),
    ),
    _make_suite(
        "one-sided-others",
        "Signalled and strided puts, and locks",
        "one_sided",
        ("put_signal", "iput", "iget", "lock"),
        (8, SMALL, LARGE),
        peers=["shmem4py"],
    ),
    _make_suite(
        "allocation",
        "Allocating, first writing and freeing a symmetric array",
        "allocation",
        ("empty", "zeros"),
        (37, LARGE, HUGE),
        peers=["shmem4py"],
        memories=["heap"],
        has_target=False,
    ),
    _make_suite(
        "teams", "Making and destroying a team", "teams", ["team"], [], [2, 4], memories=["heap"]
    ),
    _make_suite(
        "local",
        "Element-wise kernels and matmul on one core",
        "local",
        (
            *expand_operations(["add"], "float32", "float16", "strided", "block_range"),
            "scale",
            "cast",
            "fill",
            "matmul",
        ),
        (TINY, MEDIUM, 3_000_000),
        pes=[1],
        peers=["numpy"],
        has_target=False,
    ),
    _make_suite(
        "torch-others",
        "The other calls of torch.distributed",
        "torch_call",
        (
            *("allreduce/async", "reduce_scatter", "reduce_to", "allgather", "allgather/list"),
            *("alltoall", "broadcast", "gather", "scatter", "sendrecv", "barrier"),
        ),
        (SMALL, LARGE),
        peers=["gloo"],
    ),
    PairSuite(
        "command",
        "The figures of shmem-bench beside those of this script",
        _COMMAND_MEASUREMENTS,
        second_workload="command",
        scale=1,
        bounds=(1 / 1.5, 1.5),
        columns=("Python", "shmem-bench"),
    ),
    PairSuite(
        "growth",
        "Time and peak memory at ten times the work",
        _GROWTH_MEASUREMENTS,
        second_workload="growth",
        scale=10,
        bounds=(0, 15),
        columns=("1x", "10x"),
    ),
]
