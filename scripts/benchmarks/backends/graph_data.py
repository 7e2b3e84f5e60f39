"""Two graphs with other shapes than the demo's, shared by all backends."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case, Group
from shmem.bench.workload import Allocate

from .data import bind_read

GRAPH_SHAPES = ("update", "residual")
DTYPE = np.dtype(np.int32)


class Calls(NamedTuple):
    """`kernels` has NumPy's element-wise functions. Collectives take (target, source)."""

    kernels: Any
    allreduce: Callable[..., object]
    reduce_scatter: Callable[..., object]
    allgather: Callable[..., object]


class GraphData:
    """`out` is computed from `x`, which differs between PEs, and `w`, which does not."""

    def __init__(self, group: Group, measurement: Measurement, allocate: Allocate) -> None:
        self._group, self._measurement = group, measurement
        self._block = -(-measurement.size // (DTYPE.itemsize * group.n_pes))
        self._pattern = np.arange(self._block * group.n_pes, dtype=DTYPE) % 1009
        self.x, self.w, self.out = (allocate(self._pattern.size, DTYPE) for _ in range(3))
        self.w[...] = 50 * self._pattern[::-1]
        self._write_input()

    def bind_steps(self, calls: Calls, temporary: Callable[..., Any]) -> Callable[[], None]:
        x, w, out, kernels = self.x, self.w, self.out, calls.kernels
        first, second = temporary(x.size, DTYPE), temporary(x.size, DTYPE)
        part = temporary(self._block, DTYPE)

        def update() -> None:
            """Sum the gradients, then a chain of element-wise steps."""
            calls.allreduce(first, x)
            kernels.multiply(first, 3, out=second)
            kernels.add(second, w, out=second)
            kernels.multiply(second, 2, out=first)
            kernels.subtract(w, first, out=out)

        def residual() -> None:
            """Each PE works on its slice of the sum; the gathered slices are added to the input."""
            calls.reduce_scatter(part, x)
            kernels.multiply(part, 3, out=part)
            calls.allgather(first, part)
            kernels.add(first, x, out=second)
            kernels.subtract(second, w, out=out)

        return {"update": update, "residual": residual}[self._measurement.operation]

    def make_case(self, call: Callable[[], object]) -> Case:
        size, read_target = self._measurement.size, bind_read(self.out)
        return Case(call, (), size, self._write_input, self._count_errors, 1, read_target)

    def _write_input(self) -> None:
        np.add(self._pattern, self._group.pe, out=self.x)

    def _count_errors(self) -> int:
        total = sum(self._pattern + pe for pe in range(self._group.n_pes))
        if self._measurement.operation == "update":
            return np.count_nonzero(self.out != -6 * total - self.w)
        return np.count_nonzero(self.out != 3 * total + self.x - self.w)
