"""The workloads in mpi4py."""

from contextlib import ExitStack

import numpy as np
from mpi4py import MPI

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case

from .data import DemoData
from .graph_data import Calls, GraphData
from .mpi_calls import InterfaceWorkloads
from .mpi_collectives import WORLD, make_spec
from .mpi_kernels import KernelWorkloads


class Backend(InterfaceWorkloads, KernelWorkloads):
    def __init__(self) -> None:
        self.pe: int = WORLD.rank
        self.n_pes: int = WORLD.size
        self.barrier = WORLD.Barrier

    def reduce_max(self, value: float) -> float:
        return WORLD.allreduce(value, MPI.MAX)

    def make_demo_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = DemoData(self, measurement, np.empty)
        a, b, result = data.a, data.b, data.result
        c, all_a, all_b = np.empty_like(a), np.empty_like(result), np.empty_like(result)
        gather_a, gather_b = ((make_spec(a), make_spec(all_a)), (make_spec(b), make_spec(all_b)))

        def run_steps() -> None:
            np.add(a, b, out=c)
            np.copyto(a, c)
            WORLD.Allgather(*gather_a)
            WORLD.Allgather(*gather_b)
            np.add(all_a, all_b, out=result)

        return data.make_case(run_steps)

    def make_shapes_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        """Return a case that runs a graph of `graph_data` as separate steps."""
        data = GraphData(self, measurement, np.empty)
        collectives = (
            lambda target, source, call=call: call((source, MPI.INT), (target, MPI.INT))
            for call in (WORLD.Allreduce, WORLD.Reduce_scatter_block, WORLD.Allgather)
        )
        return data.make_case(data.bind_steps(Calls(np, *collectives), np.empty))
