"""Built-in kernels. Each runs eagerly, on a stream or in a graph."""

from shmem.kernels.elementwise import add, cast, fill, maximum, minimum, multiply, scale, subtract
from shmem.kernels.fused import allgather_matmul, matmul_allreduce, matmul_reduce_scatter
from shmem.kernels.matmul import matmul
from shmem.kernels.moe.routing import Dispatch, moe_combine, moe_dispatch
from shmem.kernels.scatter.reduce import scatter_reduce

__all__ = [
    "Dispatch",
    "add",
    "allgather_matmul",
    "cast",
    "fill",
    "matmul",
    "matmul_allreduce",
    "matmul_reduce_scatter",
    "maximum",
    "minimum",
    "moe_combine",
    "moe_dispatch",
    "multiply",
    "scale",
    "scatter_reduce",
    "subtract",
]
