"""Collectives in mpi4py, each in its fastest idiomatic form, with preallocated buffers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from mpi4py import MPI

from benchmarks.measurement import Measurement
from shmem.bench.operations import get_variable_counts
from shmem.bench.timing import BoundCall, Case
from shmem.bench.workload import Allocate, Workload

from .collective_variants import CollectiveVariants
from .data import make_checked_case

WORLD = MPI.COMM_WORLD

# mpi4py's method names where they differ from shmem's. The default operator is sum.
_METHODS = {"broadcast": "bcast", "reduce_scatter": "reduce_scatter_block", "reduce_to": "reduce"}
_OPS = {
    "prod": MPI.PROD,
    "max": MPI.MAX,
    "min": MPI.MIN,
    "and": MPI.BAND,
    "or": MPI.BOR,
    "xor": MPI.BXOR,
}


def make_spec(array: np.ndarray, *counts: object) -> tuple[Any, ...]:
    """Return a buffer specification with an explicit datatype, which saves a lookup per call."""
    if array.dtype.kind not in "biufc":
        array = array.view(np.uint8)
    return (array, *counts, MPI.Datatype.fromcode(array.dtype.char))


def _bind(
    data: Workload, comm: MPI.Comm = WORLD, form: str = "{}", sized: bool = False
) -> BoundCall:
    """Bind the call of `data`. `form` selects a variant of the method, as "i{}" does."""
    name, shape = data.operation.name, data.shape
    call = getattr(comm, form.format(_METHODS.get(name, name)).capitalize())
    counts = [get_variable_counts(shape)] if name == "alltoallv" else [shape.count] * sized
    source, target = make_spec(data.source, *counts), make_spec(data.target, *counts)
    if name == "barrier":
        return call, ()
    if name == "broadcast":
        return call, (target, shape.root)
    if name == "sendrecv":
        return call, (source, shape.right, 0, target, shape.left)
    if name == "reduce_to":
        return call, (source, target, *(_get_op_arguments(data) or [MPI.SUM]), shape.root)
    if data.operation.rooted:
        return call, (source, target, shape.root)
    return call, (source, target, *_get_op_arguments(data))


def _get_op_arguments(data: Workload) -> list[MPI.Op]:
    if data.operation.reduces and data.dtype == bool:
        return [{"sum": MPI.LOR, "prod": MPI.LAND, "xor": MPI.LXOR}[data.op]]
    return [_OPS[data.op]] if data.op in _OPS else []


def _bind_collect(data: Workload) -> BoundCall:
    """As in shmem, a PE knows only its own length, so the lengths are exchanged first."""
    source = data.source[: data.operation.input_length(data.shape)]
    lengths = np.empty(WORLD.size, np.int64)
    exchange = make_spec(np.array([source.size])), make_spec(lengths)
    send_buffer, (target, datatype) = make_spec(source), make_spec(data.target)

    def collect() -> None:
        WORLD.Allgather(*exchange)
        WORLD.Allgatherv(send_buffer, (target, lengths.tolist(), datatype))

    return collect, ()


def _bind_average(data: Workload) -> BoundCall:
    (call, args), total, n_pes = _bind(data), data.target, WORLD.size
    divide = np.floor_divide if data.dtype.kind in "iu" else np.divide

    def average() -> None:
        call(*args)
        divide(total, n_pes, total)

    return average, ()


def _bind_float32_allreduce(data: Workload) -> BoundCall:
    target, source, wide = data.target, data.source, np.empty(data.source.size, np.float32)
    args = MPI.IN_PLACE, make_spec(wide), *_get_op_arguments(data)

    def allreduce() -> None:
        wide[...] = source
        WORLD.Allreduce(*args)
        target[...] = wide

    return allreduce, ()


class CollectiveWorkloads(CollectiveVariants):
    def get_object_call(self, name: str) -> Callable[..., Any]:
        return getattr(WORLD, _METHODS.get(name, name))

    def get_allocator(self, measurement: Measurement, cleanup: ExitStack) -> Allocate:
        return np.empty

    def split(self, size: int, cleanup: ExitStack) -> tuple[MPI.Comm, int, int]:
        comm = WORLD.Split(self.pe // size, self.pe)
        cleanup.callback(comm.Free)
        return comm, comm.rank, comm.size

    def bind(self, data: Workload, team: MPI.Comm | None = None) -> BoundCall:
        if data.operation.name == "collect":
            return _bind_collect(data)
        if data.op == "avg":
            return _bind_average(data)
        if data.operation.reduces and data.dtype.kind == "V":  # no MPI reduces bfloat16
            return _bind_float32_allreduce(data)
        return _bind(data, team or WORLD)

    def bind_views(self, data: Workload, target: np.ndarray, source: np.ndarray) -> BoundCall:
        if data.operation.name == "allreduce" and source.flags.f_contiguous:
            return WORLD.Allreduce, (make_spec(source), make_spec(target))  # order is irrelevant
        call, args = _bind(data)
        packed, result = data.source.reshape(source.shape), data.target.reshape(target.shape)

        def call_packed() -> None:
            packed[...] = source
            call(*args)
            target[...] = result

        return call_packed, ()

    def bind_in_place(self, data: Workload) -> BoundCall:
        call, count = _bind(data)[0], data.shape.count
        if data.operation.name == "allgather":
            data.source = data.target[self.pe * count :][:count]
            return call, (MPI.IN_PLACE, make_spec(data.target))
        data.target = data.source[:count]
        return call, (MPI.IN_PLACE, make_spec(data.source))

    def bind_size(self, data: Workload) -> BoundCall:
        return _bind(data, sized=True)

    def bind_fresh(self, data: Workload) -> BoundCall:
        call, (source, datatype) = _bind(data)[0], make_spec(data.source)
        length, dtype = data.target.size, data.dtype

        def call_on_new_arrays() -> None:
            data.target = target = np.empty(length, dtype)
            call((source.copy(), datatype), (target, datatype))

        return call_on_new_arrays, ()

    def bind_requests(self, data: Workload) -> BoundCall:
        target, source = make_spec(data.target), make_spec(data.source)
        left, right = data.shape.left, data.shape.right

        def exchange() -> None:
            receive, send = WORLD.Irecv(target, left), WORLD.Isend(source, right)
            receive.Wait()
            send.Wait()

        return exchange, ()

    def make_stream_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        parts = self._make_batch(measurement, cleanup)
        calls = [_bind(part, form="i{}") for part in parts]

        def start_and_wait() -> None:
            MPI.Request.Waitall([call(*args) for call, args in calls])

        return make_checked_case(measurement, parts, start_and_wait)

    def make_prepared_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        parts = self._make_batch(measurement, cleanup)
        requests = [call(*args) for call, args in (_bind(part, form="{}_init") for part in parts)]
        for request in requests:
            cleanup.callback(request.Free)

        def start_and_wait() -> None:
            for request in requests:
                request.Start()
            for request in requests:
                request.Wait()

        return make_checked_case(measurement, parts, start_and_wait)
