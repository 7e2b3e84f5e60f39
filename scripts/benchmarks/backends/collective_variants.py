"""Variants of a collective call, each written once for shmem and mpi4py."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from itertools import cycle, islice, starmap
from math import gcd
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.measurement import ROTATE, Measurement
from shmem.bench.timing import BoundCall, Case, Group
from shmem.bench.workload import Allocate, Workload

from .data import bind_read, make_case, make_checked_case, make_workload

MAX_SIZES = 2000
COLUMNS = 50  # of a transposed view
TEAM_SIZE = 2


def get_batch_length(measurement: Measurement) -> int:
    """Return the number of concurrent calls in an operation such as `allreduce/x8`."""
    return int(measurement.operation.rpartition("/x")[2])


class CollectiveVariants(Group):
    """A backend binds each variant's call. The data and the check are shared."""

    @abstractmethod
    def get_object_call(self, name: str) -> Callable[..., Any]:
        """Return the form for objects of a call such as `gather` or `recv`."""

    @abstractmethod
    def get_allocator(self, measurement: Measurement, cleanup: ExitStack) -> Allocate: ...

    @abstractmethod
    def split(self, size: int, cleanup: ExitStack) -> tuple[Any, int, int]:
        """Return this PE's team of `size` consecutive PEs, its rank there, and the team's size."""

    @abstractmethod
    def bind(self, data: Workload, team: Any = None) -> BoundCall: ...

    @abstractmethod
    def bind_views(self, data: Workload, target: np.ndarray, source: np.ndarray) -> BoundCall:
        """Bind the call on arrays that are not in C order. `data` may provide packing buffers."""

    @abstractmethod
    def bind_in_place(self, data: Workload) -> BoundCall:
        """Make one array of `data` a view of the other, and bind the call."""

    @abstractmethod
    def bind_size(self, data: Workload) -> BoundCall:
        """Bind the call on oversized arrays, with an explicit size."""

    @abstractmethod
    def bind_fresh(self, data: Workload) -> BoundCall:
        """Bind a call that copies the source, and replaces `data.target` with a new array."""

    @abstractmethod
    def bind_requests(self, data: Workload) -> BoundCall: ...

    def _make_data(self, measurement: Measurement, cleanup: ExitStack, seed: int = 0) -> Workload:
        return make_workload(self, measurement, self.get_allocator(measurement, cleanup), seed=seed)

    def _make_batch(self, measurement: Measurement, cleanup: ExitStack) -> list[Workload]:
        seeds = range(get_batch_length(measurement))
        return [self._make_data(measurement, cleanup, seed) for seed in seeds]

    def make_collective_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = self._make_data(measurement, cleanup)
        if measurement.variant != ROTATE:
            return make_case(measurement, data, self.bind(data))
        parts = [_reshape(data, root=root) for root in range(self.n_pes)]
        return self._make_cycling_case(measurement, parts, len(parts))

    def _make_cycling_case(
        self, measurement: Measurement, parts: list[Workload], check_count: int
    ) -> Case:
        """Return a case whose calls run each of `parts` in turn. The parts share their arrays."""
        functions, arguments = zip(*map(self.bind, parts), strict=True)
        call = starmap(functions[0], cycle(arguments)).__next__  # adds no Python frame

        def count_errors() -> int:
            cases = (make_checked_case(measurement, [part], *self.bind(part)) for part in parts)
            return sum(case.count_errors() for case in islice(cases, check_count))

        longest = max(parts, key=lambda part: part.shape.count)
        return replace(make_case(measurement, longest, (call, ())), count_errors=count_errors)

    def make_in_place_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = self._make_data(measurement, cleanup)
        return make_checked_case(measurement, [data], *self.bind_in_place(data))

    def make_fresh_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = self._make_data(measurement, cleanup)
        case = make_checked_case(measurement, [data], *self.bind_fresh(data))
        return replace(case, read_target=lambda: bind_read(data.target)())

    def make_requests_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = self._make_data(measurement, cleanup)
        return make_checked_case(measurement, [data], *self.bind_requests(data))

    def make_given_size_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        allocate = self.get_allocator(measurement, cleanup)
        data = make_workload(self, measurement, lambda length, dtype: allocate(2 * length, dtype))
        return make_checked_case(measurement, [data], *self.bind_size(data))

    def make_sub_team_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        allocate = self.get_allocator(measurement, cleanup)
        team, pe, n_pes = self.split(TEAM_SIZE, cleanup)
        data = make_workload(
            SimpleNamespace(pe=pe, n_pes=n_pes),
            measurement,
            # The last team may be smaller, but heap arrays have one size on all PEs.
            lambda length, dtype: allocate(int(self.reduce_max(length)), dtype)[:length],
            seed=self.pe // TEAM_SIZE,
        )
        return make_case(measurement, data, self.bind(data, team))

    def make_changing_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case whose calls vary in length, from three quarters of the size up."""
        data = self._make_data(measurement, cleanup)
        max_count = data.shape.count
        decrements = np.random.default_rng(0).permutation(max_count // 4 + 1)[:MAX_SIZES]
        parts = [_truncate(data, max_count - decrement) for decrement in decrements.tolist()]
        return self._make_cycling_case(measurement, parts, check_count=3)

    def make_views_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case on strided views or transposed matrices."""
        allocate = self.get_allocator(measurement, cleanup)
        data, buffers = (make_workload(self, measurement, np.empty) for _ in range(2))

        def make_view(length: int) -> np.ndarray:
            if measurement.operation.endswith("/strided"):
                return allocate(2 * length, data.dtype)[::2]
            return allocate(length, data.dtype).reshape(gcd(data.shape.count, COLUMNS), -1).T

        def write_input() -> None:
            source[...] = data.source.reshape(source.shape)

        def count_errors() -> int:
            data.target[...] = target.ravel()
            return data.count_errors()

        target, source = make_view(data.target.size), make_view(data.source.size)
        target[...] = 0
        write_input()
        call, args = self.bind_views(buffers, target, source)
        return Case(call, args, measurement.size, write_input, count_errors, 1, bind_read(target))

    def make_objects_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case that sends dictionaries, each with `measurement.size` bytes."""
        pe, pes, name = self.pe, range(self.n_pes), measurement.name
        call = self.get_object_call(name.removesuffix("_object"))

        def make_object(sender: int, receiver: int = 0) -> dict[str, Any]:
            data = np.random.default_rng([sender, receiver]).bytes(measurement.size)
            return {"pe": sender, "data": data}

        own, gathered = make_object(pe), [make_object(sender) for sender in pes]
        per_receiver = [make_object(pe, receiver) for receiver in pes]
        args, expected = {
            "broadcast_object": ((own, 0), gathered[0]),
            "allgather_object": ((own,), gathered),
            "gather_object": ((own, 0), None if pe else gathered),
            "scatter_object": ((None if pe else per_receiver, 0), make_object(0, pe)),
            "alltoall_object": ((per_receiver,), [make_object(sender, pe) for sender in pes]),
            "send_object": ((), gathered[pe - 1]),
        }[name]
        if name == "send_object":
            call = self._bind_object_ring(own)
        return Case(call, args, measurement.size, lambda: None, lambda: call(*args) != expected)

    def _bind_object_ring(self, value: object) -> Callable[[], object]:
        """Bind a call in which each PE sends `value` to the next, in turn from PE 0."""
        send, receive = self.get_object_call("send"), self.get_object_call("recv")
        right = (self.pe + 1) % self.n_pes

        def send_and_receive() -> object:
            send(value, right)
            return receive()

        def receive_and_send() -> object:
            received = receive()
            send(value, right)
            return received

        return receive_and_send if self.pe else send_and_receive

    def make_teams_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        def split_and_free() -> int:
            with ExitStack() as stack:
                return self.split(TEAM_SIZE, stack)[1]

        expected = self.pe % TEAM_SIZE
        return Case(split_and_free, (), 0, lambda: None, lambda: split_and_free() != expected)


def _reshape(data: Workload, **changes: int) -> Workload:
    part = copy(data)
    part.shape = replace(data.shape, **changes)
    return part


def _truncate(data: Workload, count: int) -> Workload:
    part = _reshape(data, count=count)
    part.target = data.target[: data.target.size // data.shape.count * count]
    part.source = data.source[: data.source.size // data.shape.count * count]
    return part
