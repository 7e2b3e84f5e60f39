"""Collectives in shmem, through each of its interfaces, and their lower bound."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import shmem
from benchmarks.measurement import ROTATE, Measurement
from shmem.bench.library import ShmemGroup, bind_workload, capture_workloads, open_allocator
from shmem.bench.timing import BoundCall, Case
from shmem.bench.workload import Allocate, Workload

from .collective_variants import CollectiveVariants, get_batch_length
from .data import DemoData, get_result, make_case, make_checked_case, make_workload

GRAPH_COLLECTIVES = 32
_WITH_SIZE = {"allreduce": "reduce", "allgather": "fcollect"}  # their own names take no size


class CollectiveWorkloads(ShmemGroup, CollectiveVariants):
    def get_object_call(self, name: str) -> Callable[..., Any]:
        return getattr(shmem, f"{name}_object")

    def get_allocator(self, measurement: Measurement, cleanup: ExitStack) -> Allocate:
        return cleanup.enter_context(open_allocator(measurement.memory))

    def split(self, size: int, cleanup: ExitStack) -> tuple[shmem.Team, int, int]:
        team = shmem.TEAM_WORLD.split(self.pe // size, self.pe)
        cleanup.callback(team.destroy)
        return team, team.my_pe(), team.n_pes()

    def bind(self, data: Workload, team: shmem.Team | None = None) -> BoundCall:
        call, args = bind_workload(data)
        if team is None:
            return call, args
        return (partial(call, team=team), args) if args else (shmem.barrier, (team,))

    def bind_views(self, data: Workload, target: np.ndarray, source: np.ndarray) -> BoundCall:
        call, args = bind_workload(data)
        return call, (target, source, *args[2:])

    def bind_in_place(self, data: Workload) -> BoundCall:
        own_block = slice(self.pe * data.shape.count, (self.pe + 1) * data.shape.count)
        if data.operation.name == "allgather":
            data.source = data.target[own_block]
        else:
            data.target = data.source[own_block] if data.operation.block_per_pe else data.source
        return bind_workload(data)

    def bind_size(self, data: Workload) -> BoundCall:
        call = getattr(shmem, _WITH_SIZE.get(data.operation.name, data.operation.name))
        return partial(call, size=data.shape.count), bind_workload(data)[1]

    def bind_fresh(self, data: Workload) -> BoundCall:
        call, source = bind_workload(data)[0], data.source
        length, dtype = data.target.size, data.dtype

        def call_on_new_arrays() -> None:
            data.target = target = np.empty(length, dtype)
            call(target, source.copy())

        return call_on_new_arrays, ()

    def bind_requests(self, data: Workload) -> BoundCall:
        target, source, left, right = data.target, data.source, data.shape.left, data.shape.right

        def exchange() -> None:
            receive, send = shmem.irecv(target, left), shmem.isend(source, right)
            receive.wait()
            send.wait()

        return exchange, ()

    def make_stream_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        parts = self._make_batch(measurement, cleanup)
        stream = cleanup.enter_context(shmem.Stream())
        calls = [bind_workload(part) for part in parts]

        def start_and_wait() -> None:
            for call, args in calls:
                call(*args, stream=stream)
            stream.synchronize()

        return make_checked_case(measurement, parts, start_and_wait)

    def make_prepared_case(
        self, measurement: Measurement, cleanup: ExitStack, restarts: bool = False
    ) -> Case:
        """Return a case that prepares a handle, or restarts one, and runs its rounds."""
        rounds = get_batch_length(measurement)
        count = -(-measurement.size // 4)
        data = self._make_data(measurement._replace(size=4 * count * rounds), cleanup)
        prepare = getattr(cleanup.enter_context(shmem.CommQueue()), data.operation.name)
        indices = range(rounds)

        def prepare_and_run() -> shmem.Handle:
            handle = prepare(data.target, data.source, count, repeat=rounds)
            for _ in indices:
                handle.commit()
            for _ in indices:
                handle.wait()
            return handle

        def restart_and_run(handle: shmem.Handle) -> None:
            handle.restart()
            for _ in indices:
                handle.commit()
            for _ in indices:
                handle.wait()

        bound_call = (restart_and_run, (prepare_and_run(),)) if restarts else (prepare_and_run, ())
        case = make_checked_case(measurement, [data], *bound_call)
        return replace(case, operations_per_call=rounds)

    def make_restart_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        return self.make_prepared_case(measurement, cleanup, restarts=True)

    def make_replay_case(
        self, measurement: Measurement, cleanup: ExitStack, length: int = 1
    ) -> Case:
        allocate = self.get_allocator(measurement, cleanup)
        root_count = self.n_pes if measurement.variant == ROTATE else 1
        parts = [
            make_workload(self, measurement, allocate, index, root=index % root_count)
            for index in range(length)
        ]
        return make_checked_case(measurement, parts, capture_workloads(parts, cleanup))

    def make_graph_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case that replays many collectives, each with its own arrays and values."""
        return self.make_replay_case(measurement, cleanup, GRAPH_COLLECTIVES)

    def make_floor_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return the lower bound: a local copy of as many bytes as the collective writes."""
        if measurement.operation == "demo":
            return DemoData(
                self, measurement, self.get_allocator(measurement, cleanup)
            ).make_floor_case()
        if measurement.operation == "collect":  # its blocks average the size
            measurement = measurement._replace(operation="allgather")
        data = self._make_data(measurement, cleanup)
        operation, shape = data.operation, data.shape
        length = get_result(data).size
        target, source = data.target[:length], data.source[:length]
        if operation.in_place:  # the root writes nothing, and the others need a source
            source = self.get_allocator(measurement, cleanup)(length, data.dtype)
            if shape.is_root:
                target, source = target[:0], source[:0]
        source[...] = 1  # for a PE that has no input
        if source.size < target.size:
            target = target.reshape(-1, source.size)

        def count_errors() -> int:
            return np.count_nonzero(target != source)

        case = make_case(measurement, data, (np.copyto, (target, source)))
        return replace(case, count_errors=count_errors)
