"""The calls and operators that a signature can name."""


def get_mpi_names(method: str) -> tuple[str, str, str]:
    """Return the names of the blocking, non-blocking and persistent forms of an MPI collective."""
    return f"Comm.{method}", f"Comm.I{method.lower()}", f"Comm.{method}_init"


_MPI_FIXED_COUNT = (
    "Bcast", "Gather", "Scatter", "Allgather", "Alltoall", "Reduce", "Allreduce", "Reduce_scatter",
    "Reduce_scatter_block", "Scan", "Exscan",
)  # fmt: skip
_MPI_NO_COUNT = (
    "Barrier", "Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoallw", "Neighbor_allgather",
    "Neighbor_allgatherv", "Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw",
)  # fmt: skip
_MPI_OBJECTS = (
    "bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan", "exscan",
    "neighbor_allgather", "neighbor_alltoall",
)  # fmt: skip

# What the count is, for the calls where it is not the size of a block.
COUNT_FORMATS = {
    "barrier": "",
    "allocate": "{} bytes",
    "free": "the array at heap offset {}",
    "team split": "arguments with hash {:x}",
    "Team.split": "",
    **dict.fromkeys(("Comm.Dup", "Comm.Idup", "Comm.Split", "Comm.Split_type", "Comm.Create"), ""),
    **dict.fromkeys(("Comm.Create_cart", "Comm.Sub"), "a grid with hash {:x}"),
    "first graph replay": "",
    "open queue": "",
    "close queue": "",
    "collect": "",
    **{f"Win.{name}": "" for name in ("Create", "Allocate", "Allocate_shared", "Fence")},
    "allreduce_value": "",
    **dict.fromkeys(("alltoallv", "gatherv", "scatterv"), "rows of {} bytes"),
    **{
        f"{name}_object": "" for name in ("broadcast", "gather", "scatter", "allgather", "alltoall")
    },
    **{f"Comm.{method}": "" for method in _MPI_OBJECTS},
    **{name: "" for method in _MPI_NO_COUNT for name in get_mpi_names(method)},
}
CALLS = (
    "allgather", "allreduce", "reduce_scatter", "alltoall", "broadcast", "gather", "scatter",
    "reduce_to", "scan", "exclusive scan",
    *(name for method in _MPI_FIXED_COUNT for name in get_mpi_names(method)),
    *COUNT_FORMATS,
)  # fmt: skip

OPERATORS = ("sum", "prod", "max", "min", "avg", "and", "or", "xor")
# Only the MPI interface has the others. "user" stands for any function of `Op.Create`.
ALL_OPERATORS = (*OPERATORS, "land", "lor", "lxor", "maxloc", "minloc", "user")
