"""The data of the scatter_reduce suite. An operation is `mode/layout`, as in `add-noself/dim0`."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}
_IDENTITIES = {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf, "mean": 0}
# "rows" is message passing on a graph: one index for each row, and four rows for each target.
_LAYOUTS = ("vector", "dim0", "dim1", "rows")
_MODES = ("none", *_UFUNCS, *(f"{mode}-noself" for mode in _UFUNCS))
SCATTER_OPERATIONS = [f"{mode}/{layout}" for mode in _MODES for layout in _LAYOUTS]


class ScatterData:
    def __init__(self, measurement: Measurement) -> None:
        mode, layout = measurement.operation.split("/")
        self.mode = mode.removesuffix("-noself")
        self.include_self = self.mode == mode
        self.dim = int(layout == "dim1")
        order = max(isqrt(measurement.size // 4), 1)
        shape = (order * order,) if layout == "vector" else (order, order)
        random = np.random.default_rng(0)
        self.src = 0.5 + random.random(shape, np.float32)
        if layout == "rows":
            self.input = random.random((max(order // 4, 2), order), np.float32)
            self.index = np.broadcast_to(random.integers(len(self.input), size=(order, 1)), shape)
        else:
            self.input = random.random(shape, np.float32)
            self.index = random.integers(shape[self.dim], size=shape)

    def make_case(self, call: Callable[..., Any], *args: Any) -> Case:
        def count_errors() -> int:
            return int(np.count_nonzero(~np.isclose(np.asarray(call(*args)), self._run_oracle())))

        # No data moves between cores, so the calls run back to back at every size.
        return Case(call, args, 0, lambda: None, count_errors)

    def _run_oracle(self) -> np.ndarray:
        indices = list(np.indices(self.index.shape, sparse=True))
        indices[self.dim] = self.index
        selection, result = tuple(indices), self.input.copy()
        if self.mode == "none":
            result[selection] = self.src
            return result
        counts = np.ones(result.shape)
        if not self.include_self:
            result[selection], counts[selection] = _IDENTITIES[self.mode], 0
        _UFUNCS[self.mode].at(result, selection, self.src)
        np.add.at(counts, selection, 1)
        return result / counts if self.mode == "mean" else result
