"""The workloads in shmem."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

# Most suites run without torch and Numba.
lazy import torch.distributed as dist

import shmem
from benchmarks.measurement import Measurement
from shmem import kernels
from shmem.bench.timing import REWRITE_BYTES, Case
from shmem.kernels.demos.graph import record_steps

from .data import DemoData
from .fused_data import EXPERTS_PER_PE, ExpertData, ProductData
from .graph_data import Calls, GraphData
from .local_data import LocalData
from .one_sided import OneSidedWorkloads
from .scatter_data import ScatterData
from .shmem_collectives import CollectiveWorkloads
lazy from . import compiled_loops
lazy from .torch_data import init_backend, make_torch_case

COMPILED_REPEATS = 100


@shmem.kernel(writes="out")
def add_elements(block: int, n_blocks: int, x: Any, y: Any, out: Any) -> None:
    start, stop = shmem.block_range(len(out), block, n_blocks)
    for index in range(start, stop):
        out[index] = x[index] + y[index]


class Backend(CollectiveWorkloads, OneSidedWorkloads):
    library = shmem

    def make_demo_case(
        self, measurement: Measurement, cleanup: ExitStack, optimize: bool = True
    ) -> Case:
        data = DemoData(self, measurement, self.get_allocator(measurement, cleanup))
        with shmem.capture(optimize=optimize) as graph:
            record_steps(graph, data.a, data.b, data.result)
        cleanup.callback(graph.close)
        return data.make_case(graph.replay)

    def make_unoptimised_demo_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        return self.make_demo_case(measurement, cleanup, optimize=False)

    def make_shapes_case(
        self, measurement: Measurement, cleanup: ExitStack, optimize: bool = True
    ) -> Case:
        data = GraphData(self, measurement, self.get_allocator(measurement, cleanup))
        calls = Calls(kernels, shmem.allreduce, shmem.reduce_scatter, shmem.allgather)
        with shmem.capture(optimize=optimize) as graph:
            data.bind_steps(calls, graph.temporary)()
        cleanup.callback(graph.close)
        return data.make_case(graph.replay)

    def make_unoptimised_shapes_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        return self.make_shapes_case(measurement, cleanup, optimize=False)

    def make_scatter_reduce_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = ScatterData(measurement)
        arguments = data.input, data.dim, data.index, data.src, data.mode, data.include_self
        return data.make_case(kernels.scatter_reduce, *arguments)

    def make_fused_matmul_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = ProductData(self, measurement, self.get_allocator(measurement, cleanup))
        return data.make_case(getattr(kernels, measurement.operation), data.a, data.b, data.out)

    def make_experts_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = ExpertData(self, measurement, self.get_allocator(measurement, cleanup))
        arguments = data.tokens, data.experts, EXPERTS_PER_PE, data.dispatched
        if data.is_dispatch:
            return data.make_case(kernels.moe_dispatch, *arguments)
        sent = kernels.moe_dispatch(*arguments)
        return data.make_case(kernels.moe_combine, sent.tokens, data.weights, sent, data.combined)

    def make_local_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = LocalData(measurement, self.get_allocator(measurement, cleanup))
        args = data.bind_numpy()[1]
        if "block_range" in measurement.operation:
            return data.make_case(add_elements, args)
        if data.name == "cast":
            return data.make_case(kernels.cast, (data.x, None, data.out))
        if data.name == "fill":
            args = data.out, *args
        return data.make_case(getattr(kernels, data.name), args)

    def make_compiled_one_sided_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        return _wrap_in_loop(measurement, self.make_one_sided_case(measurement, cleanup))

    def make_compiled_collective_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        return _wrap_in_loop(measurement, self.make_collective_case(measurement, cleanup))

    def make_torch_call_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        init_backend("shmem")
        # The loop times a closing barrier, which goes through torch for Gloo too.
        cleanup.enter_context(patch.object(self, "barrier", dist.barrier))
        return make_torch_case(self, measurement, self.get_allocator(measurement, cleanup))


def _wrap_in_loop(measurement: Measurement, case: Case) -> Case:
    count = COMPILED_REPEATS if measurement.size < REWRITE_BYTES else 1  # large input is rewritten
    loop = getattr(compiled_loops, measurement.operation)
    return replace(case, call=loop, args=(count, *case.args), operations_per_call=count)
