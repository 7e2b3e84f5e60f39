"""The data of the local kernels' suite. The size is that of one operand."""

from collections.abc import Callable
from math import isqrt, prod
from typing import Any

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case
from shmem.bench.workload import Allocate

from .data import get_dtype

FACTOR = 3.0


class LocalData:
    def __init__(self, measurement: Measurement, allocate: Allocate) -> None:
        self.name, *details = measurement.operation.split("/")
        dtype = get_dtype(measurement)
        count = -(-measurement.size // dtype.itemsize)
        shape = (isqrt(count),) * 2 if self.name == "matmul" else (count,)
        step = 2 if "strided" in details else 1
        random = np.random.default_rng(0)

        def make_operand(dtype: np.dtype) -> np.ndarray:
            values = allocate(step * prod(shape), dtype)[::step].reshape(shape)
            values[...] = random.integers(8, size=shape, dtype=np.uint8)  # exact in every result
            return values

        self.x, self.y = make_operand(dtype), make_operand(dtype)
        self.out = make_operand(np.dtype(np.float64) if self.name == "cast" else dtype)

    def bind_numpy(self) -> tuple[Callable[..., object], tuple[Any, ...]]:
        if self.name == "fill":
            return self.out.fill, (FACTOR,)
        if self.name == "cast":
            return np.copyto, (self.out, self.x)
        if self.name == "scale":
            return np.multiply, (self.x, FACTOR, self.out)
        return getattr(np, self.name), (self.x, self.y, self.out)

    def make_case(self, call: Callable[..., object], args: tuple[Any, ...]) -> Case:
        def count_errors() -> int:
            result = self.out.copy()
            oracle, operands = self.bind_numpy()
            oracle(*operands)
            return int(np.count_nonzero(result != self.out))

        # No data moves between cores, so the calls run back to back at every size.
        return Case(call, args, 0, lambda: None, count_errors)
