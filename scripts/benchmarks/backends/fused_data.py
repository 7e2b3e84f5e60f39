"""The data of the fused kernels' suites: small integers, so that every result is exact."""

from collections.abc import Callable
from math import isqrt, prod
from typing import Any

import numpy as np

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case, Group
from shmem.bench.workload import Allocate

from .data import bind_read

INNER = 64  # the products' shared dimension
WIDTH, TOP_K, EXPERTS_PER_PE = 256, 2, 4


def _make_values(seed: int, shape: tuple[int, ...], stop: int = 8) -> np.ndarray:
    return np.random.default_rng(seed).integers(stop, size=shape).astype(np.float32)


def _make_poison(values: np.ndarray, allocate: Allocate) -> np.ndarray:
    """Return a poisoned array with the shape and dtype of `values`."""
    array = allocate(prod(values.shape), values.dtype).reshape(values.shape)
    array[...] = -1
    return array


class ProductData:
    """Operands of a square product."""

    def __init__(self, group: Group, measurement: Measurement, allocate: Allocate) -> None:
        pe, n_pes, name = group.pe, group.n_pes, measurement.operation
        self._size = measurement.size
        self.order = max(isqrt(measurement.size // 4) // n_pes, 1) * n_pes
        rows = self.order // n_pes if name == "allgather_matmul" else self.order
        lefts = [_make_values(member, (rows, INNER)) for member in range(n_pes)]
        rights = [_make_values(n_pes + member, (INNER, self.order)) for member in range(n_pes)]
        if name == "allgather_matmul":
            self._expected = np.concatenate(lefts) @ rights[pe]
        else:
            self._expected = np.sum(np.matmul(lefts, rights), axis=0)
        if name == "matmul_reduce_scatter":
            self._expected = np.split(self._expected, n_pes)[pe]
        self._left = lefts[pe]
        self.a, self.b = _make_poison(self._left, allocate), _make_poison(rights[pe], allocate)
        self.out = _make_poison(self._expected, allocate)
        self.a[...], self.b[...] = self._left, rights[pe]

    def make_case(self, call: Callable[..., object], *args: Any) -> Case:
        return Case(
            call,
            args,
            self._size,
            lambda: np.copyto(self.a, self._left),
            lambda: int(np.count_nonzero(self.out != self._expected)),
            read_target=bind_read(self.out),
        )


class ExpertData:
    """Tokens that each pick distinct experts at random. An expert returns its input."""

    def __init__(self, group: Group, measurement: Measurement, allocate: Allocate) -> None:
        pe, n_pes = group.pe, group.n_pes
        self._size = measurement.size
        self.is_dispatch = measurement.operation == "moe_dispatch"
        count, n_experts = max(measurement.size // (4 * WIDTH), 1), n_pes * EXPERTS_PER_PE
        tokens = _make_values(0, (n_pes, count, WIDTH))
        scores = _make_values(1, (n_pes, count, n_experts), 1000)
        experts = scores.argsort(kind="stable")[..., :TOP_K]
        local_experts = range(pe * EXPERTS_PER_PE, (pe + 1) * EXPERTS_PER_PE)
        self._received = np.concatenate([tokens[(experts == e).any(axis=2)] for e in local_experts])
        self._tokens, self.experts = tokens[pe], experts[pe].copy()
        self.weights = 1 + _make_values(2 + pe, (count, TOP_K))
        self.tokens, self.combined = (_make_poison(tokens[pe], allocate) for _ in range(2))
        self.tokens[...] = self._tokens
        # Heap arrays have one size on all PEs.
        buffer = _make_poison(tokens.reshape(-1, WIDTH).repeat(TOP_K, axis=0), allocate)
        self.dispatched = buffer[: len(self._received)]

    def make_case(self, call: Callable[..., object], *args: Any) -> Case:
        if self.is_dispatch:
            source, values = self.tokens, self._tokens
            result, expected = self.dispatched, self._received
        else:
            source, values = self.dispatched, self._received
            result, expected = self.combined, self._tokens * self.weights.sum(1, keepdims=True)
        return Case(
            call,
            args,
            self._size,
            lambda: np.copyto(source, values),
            lambda: int(np.count_nonzero(result != expected)),
            read_target=bind_read(result),
        )
