"""The calls of torch.distributed, which are the same under every backend."""

import atexit

import torch
import torch.distributed as dist

from benchmarks.measurement import Measurement
from shmem.bench.timing import BoundCall, Case, Group
from shmem.bench.workload import Allocate, Workload

from .data import make_checked_case, make_workload


def init_backend(backend: str) -> None:
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group(backend)
        atexit.register(dist.destroy_process_group)  # or Gloo's threads may abort the exit


def make_torch_case(group: Group, measurement: Measurement, allocate: Allocate) -> Case:
    data = make_workload(group, measurement, allocate)
    if data.operation.name in ("allreduce", "reduce_to"):  # torch has them only in place
        data.target = data.source
    return make_checked_case(measurement, [data], *_bind(data, measurement.operation))


def _bind(data: Workload, operation: str) -> BoundCall:
    target, source, shape = torch.from_numpy(data.target), torch.from_numpy(data.source), data.shape
    targets, sources = list(target.chunk(shape.n_pes)), list(source.chunk(shape.n_pes))

    def exchange() -> None:
        for request in dist.irecv(target, shape.left), dist.isend(source, shape.right):
            request.wait()

    def all_reduce_async() -> None:
        dist.all_reduce(source, async_op=True).wait()

    return {
        "barrier": (dist.barrier, ()),
        "allreduce": (dist.all_reduce, (source,)),
        "allreduce/async": (all_reduce_async, ()),
        "reduce_to": (dist.reduce, (source, 0)),
        "broadcast": (dist.broadcast, (target, 0)),
        "allgather": (dist.all_gather_single, (target, source)),
        "allgather/list": (dist.all_gather, (targets, source)),
        "reduce_scatter": (dist.reduce_scatter_single, (target, source)),
        "alltoall": (dist.all_to_all_single, (target, source)),
        "gather": (dist.gather, (source, targets if shape.is_root else None, 0)),
        "scatter": (dist.scatter, (target, sources if shape.is_root else None, 0)),
        "sendrecv": (exchange, ()),
    }[operation]
