"""The description of a function whose calls go to an entry point. See `scheduling.frameless`.

site = FramelessSite | a Parameter for each of the function's | an Operand for each argument
"""

from ctypes import Structure, c_int64, py_object
from enum import IntEnum

from shmem.abi.layout import make_int64_fields

MAX_OPERANDS = 16  # also limits the parameters


class GlobalCell(Structure):
    """A copy of a global of `dispatch`."""

    _fields_ = (("value", py_object), ("function", c_int64))  # the latter if it is a builtin


class FramelessSite(Structure):
    _fields_ = make_int64_fields(
        "parameter_count",
        "operand_count",
        "returns_none",
        "entry_point",  # the address of a GlobalCell
        "run_in_frame",  # from here on, Python objects. It calls its arguments from a named frame
        "self_type",  # the class of the first argument, or 0 for any
        "checked_type",  # an owned reference to the latest subclass of that
        "handle_type",  # the class whose first slot gets the result, or 0
    )


class Parameter(Structure):
    _fields_ = make_int64_fields(
        "name",
        "default",  # 0 if it has none
        "is_operand",  # if not, an argument other than the default takes the slow path
    )


class OperandKind(IntEnum):
    """Where an operand's value comes from, given the `source` of its Operand."""

    PARAMETER = 0  # the index of a parameter
    CONSTANT = 1  # the object itself
    GLOBAL = 2  # the address of a GlobalCell
    SLOT = 3  # the offset of a slot of the first argument
    OPTIONAL = 4  # as PARAMETER, but if that is None the next Operand replaces it


class Operand(Structure):
    _fields_ = make_int64_fields(
        "kind",
        "source",
        "convert",  # a function to apply to an OPTIONAL parameter, or 0
    )
