"""The records of kernel launches and of the thread pool."""

from ctypes import Structure

from shmem.abi.layout import make_int64_fields

MAX_OPERANDS = 32  # of an element-wise kernel, its output included


class LaunchDescriptor(Structure):
    """The arguments of `run_blocks`."""

    _fields_ = make_int64_fields(
        "function",  # takes a BlockCall
        "n_blocks",
        "arguments",
        "pool",  # 0 to run the blocks in order on the calling thread
        "history",  # address of the last run's nanoseconds; 0 to always use the pool
        "spans",  # 0, or address of the profiler's enter and leave, and each block's arguments
    )


class BlockCall(Structure):
    _fields_ = make_int64_fields("block", "n_blocks", "arguments")


class LoopNest(Structure):
    """The arguments of `run_loop_nest`.

    Each operand's address follows, the output first. Then, for each axis from the innermost, its
    extent and each operand's stride.
    """

    _fields_ = make_int64_fields("row_loop", "n_operands", "n_axes", "size")


class PoolState(Structure):
    _fields_ = make_int64_fields(
        "in_use",
        "epoch",  # advances for each launch, and to stop
        "sleepers",
        "stopping",
        "active_workers",  # 1 while workers may join the launch, plus 2 for each that has
        "launch",  # address of the current LaunchDescriptor
        "next_block",
        "error",
    )


class CachedLaunch(Structure):
    """An eager call that Python has accepted before. An ArgumentSpec for each argument follows.

    After those, an element-wise call has its LoopNest, whose addresses are filled in at each call.
    A repeated call has no ArgumentSpec, but a FlatArray for each argument of its kernel.
    """

    _fields_ = make_int64_fields(
        "run_blocks",  # 0 if there is nothing to run
        "function",
        "n_blocks",
        "pool",
        "history",
        "packed_bytes",  # or those of the FlatArrays
        "allocate",  # a Python function for the output; an element-wise one takes its template
        "rows",  # of an element-wise call's output, when its LoopNest was made
        "scalars",  # address of a general kernel's run-time scalars, or 0
    )


class ArgumentSpec(Structure):
    """An argument, or an item of a tuple among the arguments."""

    _fields_ = make_int64_fields(
        "kind",
        "nbytes",  # of an array's element, or of the value after an object's header
        "lowest",  # of an INTEGER
        "highest",
        "may_be_output",  # of an element-wise input: it has the output's shape and strides
    )


class FlatArray(Structure):
    """A flat array, as a block function takes it.

    With no address yet, `parent` is the index of an argument of the call, or -1 for its result.
    """

    _fields_ = make_int64_fields("parent", "address", "size", "stride")


class ElementwiseSite(Structure):
    """How the arguments of a Python function become those of `apply_cached`.

    For each parameter, its name and its index among those arguments, or MUST_BE_NONE, follow.
    """

    _fields_ = make_int64_fields(
        "owner_cell",  # a list that holds the kernel's current owner
        "casting",  # the default
        "n_parameters",
        "n_arguments",  # of `apply_cached`
    )


APPLY_ARGUMENTS = "owner", "blocks", "casting", "out"  # those of `apply_cached` before the inputs
MUST_BE_NONE = -1
ARRAY, INTEGER, BYTES = range(3)  # the kinds of ArgumentSpec
