"""The data that all backends share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.operations import OPERATIONS, ProblemSize
from shmem.bench.timing import REWRITE_BYTES, BoundCall, Case, Group
from shmem.bench.workload import REDUCTIONS, Allocate, Workload, count_mismatches

DEMO_DTYPE = np.dtype(np.int32)
NUMBER_TYPES = (
    "bool",
    *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")),
    *("float16", "bfloat16", "float32", "float64", "longdouble", "complex64", "complex128"),
)
OTHER_TYPES = ("datetime64[s]", "S7")
_read_array = partial(np.maximum.reduce, axis=None)


def get_dtype(measurement: Measurement) -> np.dtype:
    """Return the dtype that the operation names, as in `allreduce/int8/max`.

    The default is float32, or uint8 if the size is not a multiple of four.
    """
    for detail in measurement.operation.split("/"):
        if detail == "bfloat16":
            import_module("ml_dtypes")  # slow to import; registers the dtype with NumPy
        if detail in NUMBER_TYPES + OTHER_TYPES:
            return np.dtype(detail)
    return np.dtype(np.uint8 if measurement.size % 4 else np.float32)


def make_workload(
    group: Group, measurement: Measurement, allocate: Allocate, seed: int = 0, root: int = 0
) -> Workload:
    name, *details = measurement.operation.split("/")
    dtype = get_dtype(measurement)
    op = next((detail for detail in details if detail in REDUCTIONS), "sum")
    shape = ProblemSize(group.pe, group.n_pes, -(-measurement.size // dtype.itemsize), root)
    return Workload(OPERATIONS[name], shape, dtype, allocate, op, seed)


def bind_read(*targets: np.ndarray) -> Callable[[], object]:
    """Return a function that loads every byte of `targets`, about as fast as NumPy can."""
    views = [
        target.ravel("K").view(np.uint8) if target.flags.forc else target
        for target in targets
        if target.size
    ]
    if len(views) == 1:
        return partial(_read_array, views[0])
    return lambda: list(map(_read_array, views))


def get_result(data: Workload) -> np.ndarray:
    """Return the part of the target that the call writes on this PE."""
    return data.target[: sum(segment.length for segment in data.operation.result(data.shape))]


def make_case(measurement: Measurement, data: Workload, bound_call: BoundCall) -> Case:
    read_target = bind_read(get_result(data))
    return Case(*bound_call, measurement.size, data.write_input, data.count_errors, 1, read_target)


def make_checked_case(
    measurement: Measurement,
    parts: list[Workload],
    call: Callable[..., object],
    args: tuple[Any, ...] = (),
) -> Case:
    """Return a case whose `call` runs each of `parts`.

    The check makes another call on new data, since repeated in-place calls accumulate.
    """

    def write_input() -> None:
        for part in parts:
            part.write_input()

    def count_errors() -> int:
        for seed, part in enumerate(parts, start=len(parts)):
            part.reset(seed)
        call(*args)
        return sum(part.count_errors() for part in parts)

    write_input()
    read_target = bind_read(*map(get_result, parts))
    return Case(call, args, measurement.size, write_input, count_errors, len(parts), read_target)


class DemoData:
    """The graph demo's arrays. From `a = b = input`, its steps give three times all inputs."""

    def __init__(self, group: Group, measurement: Measurement, allocate: Allocate) -> None:
        gather = measurement._replace(operation=f"allgather/{DEMO_DTYPE}")
        self._gather = make_workload(group, gather, allocate)
        self.a, self.result = self._gather.source, self._gather.target
        self.b = allocate(self.a.size, DEMO_DTYPE)

    def make_case(self, call: Callable[..., object], *args: Any) -> Case:
        # The steps change `a`, so it is rewritten before every call, whatever its size.
        read_target = bind_read(self.result)
        return Case(
            call, args, REWRITE_BYTES, self._write_input, self._count_errors, 1, read_target
        )

    def make_floor_case(self) -> Case:
        """Return the lower bound: local copies into the two arrays that the steps must write."""
        blocks = self.result.reshape(-1, self.a.size)

        def copy() -> None:
            np.copyto(self.a, self.b)
            np.copyto(blocks, self.b)

        return replace(
            self.make_case(copy), count_errors=lambda: np.count_nonzero(blocks != self.a)
        )

    def _write_input(self) -> None:
        self._gather.write_input()
        self.b[...] = self.a

    def _count_errors(self) -> int:
        blocks = self.result.reshape(-1, self.a.size)
        return sum(
            count_mismatches(block, 3 * self._gather.make_period(pe))
            for pe, block in enumerate(blocks)
        )
