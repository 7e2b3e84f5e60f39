"""The binder of a collective of the MPI interface, whose operands are buffer specifications."""

from ctypes import Structure
from enum import IntEnum

from shmem.abi.layout import make_int64_fields

ALL_PEERS = -1


class InPlace(IntEnum):
    """Which operand the call lacks, since the other holds its data."""

    NEITHER = 0
    SOURCE = 1
    TARGET = 2
    SOURCE_COPY = 3  # as SOURCE, for an algorithm that needs a copy of the data


class MpiBinder(Structure):
    _fields_ = make_int64_fields(
        "context",  # the first two fields are those of a CollectiveBinder
        "comm",
        "target_extent",  # bytes per item of the specification's datatype
        "source_extent",
        "target_blocks",  # blocks in the specification; 0 if this PE ignores it
        "source_blocks",
        "in_place",  # an InPlace
        "allows_in_place",  # from here on as in a CollectiveBinder
        "own_block",
        "table",  # of a variable-count call, whose rows are bytes; else 0
        "target_is_vector",  # whether the specification has a count for each member
        "source_is_vector",
        "peer",  # the member that the other kind of specification is for, or ALL_PEERS
    )


TARGET_BASE, SOURCE_BASE, SCRATCH_BASE = range(3)  # what an offset in a recipe is relative to
VIRTUAL_SCRATCH = 1 << 62  # the scratch base of a fused recipe, which is above every address
# The unused input that takes the context of such a recipe: the row size, or the target's row count.
VARIABLE_COUNT_CONTEXT, FIXED_COUNT_CONTEXT = 2, 3


class Recipe(Structure):
    """Follows an MpiBinder. Its `RecipeStep`s follow, and then the inputs of the program."""

    _fields_ = make_int64_fields(
        "target_base",  # of the first input
        "source_base",  # of the second
        "scratch_bytes",
        "nbytes",  # about what the program moves
        "n_packs",  # the steps before the program; the others unpack after it
        "n_steps",
        "is_fused",  # whether the program runs the steps itself, in parts
        "fold",  # 0, or a Python function of (scratch, op, recvbuf) that runs after the program
    )


class RecipeStep(Structure):
    """A copy between items of a datatype and their packed form in the scratch memory.

    Those that pack ascend in `scratch_offset`, and so do those that unpack.
    """

    _fields_ = make_int64_fields(
        "base",
        "offset",
        "layout_object",  # the Python bytes of a StridedLayout
        "count",
        "scratch_offset",
        "nbytes",
    )
