"""The workloads in PyTorch, with Gloo."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case

from .scatter_data import ScatterData
from .torch_data import init_backend, make_torch_case

_MODES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


class Backend:
    def __init__(self) -> None:
        init_backend("gloo")
        self.pe: int = dist.get_rank()
        self.n_pes: int = dist.get_world_size()
        self.barrier: Callable[[], object] = dist.barrier

    def reduce_max(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()

    def make_torch_call_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        return make_torch_case(self, measurement, np.empty)

    def make_scatter_reduce_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = ScatterData(measurement)
        index = data.index if all(data.index.strides) else data.index[:, :1]
        expanded = torch.tensor(index).expand(data.index.shape)
        arguments = torch.tensor(data.input), data.dim, expanded, torch.tensor(data.src)
        if data.mode == "none":
            return data.make_case(torch.scatter, *arguments)
        call = torch.scatter_reduce
        if not data.include_self:
            call = partial(call, include_self=False)
        return data.make_case(call, *arguments, _MODES[data.mode])
