"""A derived datatype, as compiled code reads it."""

from ctypes import Structure

from shmem.abi.layout import make_int64_fields


class StridedLayout(Structure):
    """A *run* is a contiguous part of an item.

    If the runs are one strided array, a length and a stride follow for each axis, innermost first.
    Otherwise `n_runs` `Run`s follow in the order of the message, and one that starts at `size`.
    """

    _fields_ = make_int64_fields(
        "size", "extent", "true_lb", "true_ub", "offset", "run_bytes", "n_axes", "n_runs"
    )


class Run(Structure):
    _fields_ = make_int64_fields("packed_offset", "offset")
