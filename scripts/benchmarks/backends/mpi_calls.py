"""The cases that compare `shmemrun --mpi4py` with the real mpi4py, which run the same code."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from mpi4py import MPI

from benchmarks.measurement import Measurement
from shmem.bench.timing import BoundCall, Case
from shmem.bench.workload import Workload

from .data import make_case, make_checked_case
from .mpi_collectives import WORLD, CollectiveWorkloads, make_spec

PROGRAMS_DIRECTORY = Path(__file__).parents[1] / "programs"
RUN_LENGTH = 8  # of a subarray's rows
TRANSPOSED_RUN_LENGTH = 200


class InterfaceWorkloads(CollectiveWorkloads):
    def make_program_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case that runs a whole program, which asserts its own results."""
        path = PROGRAMS_DIRECTORY / f"{measurement.operation}.py"
        code = compile(path.read_text(), path, "exec")
        return Case(lambda: exec(code, {"__name__": "__main__"}), (), 0, lambda: None, int)

    def make_mpi4py_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """The part of the operation after its slash names the form of the call."""
        name, _, form = measurement.operation.partition("/")
        if name.endswith("_object"):
            return self.make_objects_case(measurement, cleanup)
        if not form:
            return self.make_collective_case(measurement, cleanup)
        if form == "nonblocking" and name == "sendrecv":
            return self.make_requests_case(measurement, cleanup)
        if form in ("nonblocking", "persistent") and name != "sendrecv":
            make = self.make_stream_case if form == "nonblocking" else self.make_prepared_case
            return make(measurement._replace(operation=f"{name}/x1"), cleanup)
        data = self._make_data(measurement, cleanup)
        if form == "w":
            return _make_transpose_case(measurement, data, cleanup)
        if form in ("vector", "subarray", "indexed"):
            return _make_datatype_case(measurement, data, form, cleanup)
        if form in ("fence", "lock", "accumulate"):
            return _make_window_case(measurement, data, form, cleanup)
        return make_checked_case(measurement, [data], *_BINDERS[form](data, cleanup))


def _bind_arrays(data: Workload, cleanup: ExitStack) -> BoundCall:
    """Pass bare arrays, as most programs do, so that the library infers counts and datatypes."""
    if data.operation.name == "sendrecv":
        return WORLD.Sendrecv, (data.source, data.shape.right, 0, data.target, data.shape.left)
    return getattr(WORLD, data.operation.name.capitalize()), (data.source, data.target)


def _bind_variable_counts(data: Workload, cleanup: ExitStack) -> BoundCall:
    name, counts = data.operation.name, [[data.shape.count] * data.shape.n_pes]
    source = make_spec(data.source, *counts * (name == "scatter"))
    target = make_spec(data.target, *counts * (name != "scatter"))
    return getattr(WORLD, f"{name.capitalize()}v"), (source, target)


def _bind_in_turn(data: Workload, receive: Callable[[], object]) -> BoundCall:
    """Bind a call in which each PE sends to the next, in turn from PE 0."""
    source, right = make_spec(data.source), data.shape.right

    def send_and_receive() -> None:
        WORLD.Send(source, right)
        receive()

    def receive_and_send() -> None:
        receive()
        WORLD.Send(source, right)

    return receive_and_send if data.shape.pe else send_and_receive, ()


def _bind_blocking(data: Workload, cleanup: ExitStack) -> BoundCall:
    target, left = make_spec(data.target), data.shape.left
    return _bind_in_turn(data, lambda: WORLD.Recv(target, left))


def _bind_probe(data: Workload, cleanup: ExitStack) -> BoundCall:
    (target, datatype), status = make_spec(data.target), MPI.Status()

    def probe_and_receive() -> None:
        WORLD.Probe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        WORLD.Recv((target, status.Get_count(datatype), datatype), status.source, status.tag)

    return _bind_in_turn(data, probe_and_receive)


def _bind_persistent(data: Workload, cleanup: ExitStack) -> BoundCall:
    requests = [
        WORLD.Recv_init(make_spec(data.target), data.shape.left),
        WORLD.Send_init(make_spec(data.source), data.shape.right),
    ]
    for request in requests:
        cleanup.callback(request.Free)

    def start_and_wait() -> None:
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)

    return start_and_wait, ()


_BINDERS = {
    "arrays": _bind_arrays,
    "v": _bind_variable_counts,
    "blocking": _bind_blocking,
    "probe": _bind_probe,
    "persistent": _bind_persistent,
}


def _make_datatype_case(
    measurement: Measurement, data: Workload, form: str, cleanup: ExitStack
) -> Case:
    """Return a case that sends the left half of a matrix: one column, or rows of several."""
    count, element = data.shape.count, make_spec(data.source)[1]
    width = 1 if form == "vector" else int(np.gcd(count, RUN_LENGTH))
    source, target = np.zeros((2, count // width, 2 * width), data.dtype)
    if form == "vector":
        datatype = element.Create_vector(count, 1, 2)
    elif form == "indexed":
        rows = np.random.default_rng(0).permutation(len(source))
        datatype = element.Create_indexed_block(width, (2 * width * rows).tolist())
    else:
        datatype = element.Create_subarray(source.shape, (len(source), width), (0, 0))
    cleanup.callback(datatype.Commit().Free)

    def write_input() -> None:
        source[:, :width] = data.source.reshape(-1, width)

    def count_errors() -> int:
        data.target[...] = target[:, :width].ravel()
        return data.count_errors() + int(np.count_nonzero(target[:, width:]))

    write_input()
    arguments = (source, 1, datatype), data.shape.right, 0, (target, 1, datatype), data.shape.left
    return Case(
        WORLD.Sendrecv, arguments, measurement.size, write_input, count_errors, 1, target.max
    )


def _make_transpose_case(measurement: Measurement, data: Workload, cleanup: ExitStack) -> Case:
    """Return an Alltoallw from blocks of columns to blocks of rows, as in a distributed FFT."""
    count, n_pes, element = data.shape.count, data.shape.n_pes, make_spec(data.source)[1]
    width = int(np.gcd(count, TRANSPOSED_RUN_LENGTH))
    source, height = np.zeros((count // width, n_pes, width), data.dtype), count // width
    sent = [
        element.Create_subarray(source.shape, (height, 1, width), (0, pe, 0)) for pe in range(n_pes)
    ]
    received = [element.Create_subarray((n_pes, count), (1, count), (pe, 0)) for pe in range(n_pes)]
    for datatype in sent + received:
        cleanup.callback(datatype.Commit().Free)

    def write_input() -> None:
        source[...] = data.source.reshape(n_pes, height, width).swapaxes(0, 1)

    write_input()
    arguments = (source, sent), (data.target, received)
    return Case(
        WORLD.Alltoallw,
        arguments,
        measurement.size,
        write_input,
        data.count_errors,
        1,
        data.target.max,
    )


def _make_window_case(
    measurement: Measurement, data: Workload, form: str, cleanup: ExitStack
) -> Case:
    """Return a case in which each PE accesses a neighbor's window in one epoch."""
    window = MPI.Win.Allocate(data.source.nbytes, comm=WORLD)
    cleanup.callback(window.Free)
    memory = np.frombuffer(window.tomemory(), data.dtype, data.source.size)
    if measurement.name == "get":
        access, local, pe, data.source = window.Get, make_spec(data.target), data.shape.left, memory
    else:
        access = window.Accumulate if form == "accumulate" else window.Put
        local, pe, data.target = make_spec(data.source), data.shape.right, memory

    def access_between_fences() -> None:
        window.Fence()
        access(local, pe)
        window.Fence()

    def access_under_lock() -> None:
        window.Lock(pe, MPI.LOCK_SHARED)
        access(local, pe)
        window.Unlock(pe)

    call = access_under_lock if form == "lock" else access_between_fences

    def count_errors() -> int:
        WORLD.Barrier()
        data.reset(seed=1)
        WORLD.Barrier()
        call()
        WORLD.Barrier()
        return data.count_errors()

    data.reset(seed=0)
    return replace(make_case(measurement, data, (call, ())), count_errors=count_errors)
