"""The fused kernels' work as separate steps in NumPy and mpi4py, with preallocated buffers."""

from contextlib import ExitStack

import numpy as np
from mpi4py import MPI

from benchmarks.measurement import Measurement
from shmem.bench.timing import Case, Group

from .fused_data import EXPERTS_PER_PE, INNER, TOP_K, WIDTH, ExpertData, ProductData
from .mpi_collectives import WORLD


class KernelWorkloads(Group):
    def make_fused_matmul_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = ProductData(self, measurement, np.empty)
        a, b, out = data.a, data.b, data.out
        product = np.empty((data.order, data.order), np.float32)
        gathered = np.empty((data.order, INNER), np.float32)
        a_buffer, out_buffer = (a, MPI.FLOAT), (out, MPI.FLOAT)
        product_buffer, gathered_buffer = (product, MPI.FLOAT), (gathered, MPI.FLOAT)

        def matmul_allreduce() -> None:
            np.matmul(a, b, out)
            WORLD.Allreduce(MPI.IN_PLACE, out_buffer)

        def matmul_reduce_scatter() -> None:
            np.matmul(a, b, product)
            WORLD.Reduce_scatter_block(product_buffer, out_buffer)

        def allgather_matmul() -> None:
            WORLD.Allgather(a_buffer, gathered_buffer)
            np.matmul(gathered, b, out)

        steps = (matmul_allreduce, matmul_reduce_scatter, allgather_matmul)
        return data.make_case({step.__name__: step for step in steps}[measurement.operation])

    def make_experts_case(self, measurement: Measurement, cleanup: ExitStack) -> Case:
        data = ExpertData(self, measurement, np.empty)
        layer = _ExpertLayer(data)
        if data.is_dispatch:
            return data.make_case(layer.dispatch)
        layer.dispatch()
        return data.make_case(layer.combine)


class _ExpertLayer:
    """Sort by expert, exchange, and regroup. `mode="clip"` avoids a copy in `take`."""

    def __init__(self, data: ExpertData) -> None:
        self.data = data
        self.by_expert = np.empty((data.experts.size, WIDTH), np.float32)
        self.by_token = np.empty((*data.experts.shape, WIDTH), np.float32)
        self.by_sender = np.empty_like(data.dispatched)
        self.received = np.empty((WORLD.size, EXPERTS_PER_PE), np.int64)
        self.labels = np.tile(np.arange(EXPERTS_PER_PE), WORLD.size)

    def dispatch(self) -> None:
        data, experts = self.data, self.data.experts.ravel()
        self.order = experts.argsort(kind="stable")
        sent = np.bincount(experts, minlength=self.received.size).reshape(self.received.shape)
        data.tokens.take(self.order // TOP_K, 0, self.by_expert, "clip")
        WORLD.Alltoall((sent, MPI.INT64_T), (self.received, MPI.INT64_T))
        self.token_buffer = self.by_expert, (sent.sum(1) * WIDTH).tolist(), MPI.FLOAT
        self.expert_buffer = self.by_sender, (self.received.sum(1) * WIDTH).tolist(), MPI.FLOAT
        WORLD.Alltoallv(self.token_buffer, self.expert_buffer)
        self.regrouping = self.labels.repeat(self.received.ravel()).argsort(kind="stable")
        self.by_sender.take(self.regrouping, 0, data.dispatched, "clip")

    def combine(self) -> None:
        data = self.data
        self.by_sender[self.regrouping] = data.dispatched
        WORLD.Alltoallv(self.expert_buffer, self.token_buffer)
        self.by_token.reshape(-1, WIDTH)[self.order] = self.by_expert
        np.matmul(data.weights[:, None], self.by_token, data.combined[:, None])
