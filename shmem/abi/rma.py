"""The codes and records of the one-sided primitives.

An element is one naturally aligned number of 1 to 8 bytes. Its type is passed as the address of its
NumPy dtype, and its value as a word: integers extended, floats as their bits.
"""

from ctypes import Structure, c_int32, c_int64, c_uint8, sizeof
from enum import IntEnum, auto
from typing import Any

from shmem.abi.executor import OBJECT_HEADER, ArrayObject
from shmem.abi.layout import WORD, make_int64_fields

# The value of an optional argument of RmaOpcode.UPDATE that the call lacks. None is user input.
ABSENT: Any = NotImplemented


class Atomic(IntEnum):
    """Users' cached machine code holds SET and ADD, so they must never change."""

    SET = 0
    ADD = 1
    AND = 2
    OR = 3
    XOR = 4
    COMPARE_SWAP = 5
    FETCH = 6


class Comparison(IntEnum):
    """A bit for each of less, equal and greater that satisfies it. These must never change."""

    LT = 1
    EQ = 2
    LE = 3
    GT = 4
    NE = 5
    GE = 6


class WaitMode(IntEnum):
    ONE = 0
    ALL = 1
    ANY = 2
    SOME = 3


class LockOperation(IntEnum):
    TRY = 0
    ENQUEUE = 1
    RELEASE = 2


class LockStatus(IntEnum):
    BUSY = 0  # after RELEASE: this PE did not hold the lock
    DONE = 1
    ABANDONED = 2  # plus the PE that finalized while holding it


class RmaOpcode(IntEnum):
    """The fast paths, with the Python objects that each takes after its code."""

    PUT = 0  # target, source, pe, size
    GET = auto()  # the same
    STRIDED_PUT = auto()  # target, source, pe, size, tst, sst, bsize; size counts blocks
    STRIDED_GET = auto()  # the same
    PUT_SIGNAL = auto()  # target, source, pe, size, signal, value, sigop
    SIGNAL = auto()  # pe, signal, value, sigop
    UPDATE = auto()  # Atomic, target, pe, value, cond, fetch; ABSENT: this PE, no fetch
    TEST = auto()  # WaitMode, ivars, Comparison, value, whether a vector, status, indices
    WAIT = auto()  # the same
    SET_LOCK = auto()  # lock
    TEST_LOCK = auto()  # lock
    CLEAR_LOCK = auto()  # lock
    POINTER = auto()  # array, pe
    FENCE = auto()
    PE_FENCE = auto()  # a PE, or an int64 array of them
    MY_PE = auto()
    N_PES = auto()


class ResultType(IntEnum):
    """What a fast path did, and how to read its result word."""

    FALLBACK = 0
    NONE = 1
    BOOL = 2
    SIGNED = 3
    UNSIGNED = 4
    FLOAT32 = 5
    FLOAT64 = 6


class WaitCondition(Structure):
    """A test of elements against values."""

    _fields_ = make_int64_fields(
        "mode",
        "comparison",
        "dtype",
        "count",
        "elements",
        "element_stride",
        "values",
        "value_stride",
        "excluded",  # address of an integer per element, or 0
        "excluded_width",
        "indices",  # SOME: where to list the elements found
        "satisfied_count",  # ALL: the leading elements that have satisfied it, and are not retested
        "result",  # ONE: the observed value. ANY: the index, or -1. SOME: the count
    )


class CallSite(Structure):
    """A call in users' compiled code, bound to this version's implementation."""

    _fields_ = make_int64_fields("entry", "kind", "n_slots", "slots", "call_python", "calls")


class DispatchKind(IntEnum):
    PYTHON = 0
    FAST_PATH = 1
    CACHED_COLLECTIVE = 2


class ArgumentSlot(Structure):
    """How a CallSite gets one argument of its fast path."""

    _fields_ = make_int64_fields(
        "argument",  # which of the call's arguments; -1 for a constant
        "object",  # the constant, or the type of the argument's descriptor; 0 for a real object
        "dtype",
    )


class DtypeObject(Structure):
    """NumPy 2's PyArray_Descr, after the object header. Only void dtypes have the last 3 fields."""

    _fields_ = (
        ("scalar_type", c_int64),
        ("kind", c_uint8),
        ("code", c_uint8),
        ("byte_order", c_uint8),
        ("number", c_int32),
        *make_int64_fields("flags", "itemsize", "alignment", "metadata", "hash", "reserved"),
        *make_int64_fields("reserved_too", "subarray", "fields", "names"),
    )


# Users' cached machine code holds this layout, so it must never change. Each argument is a
# descriptor for a Python object: space for the header, then an ArrayObject, or a value, or a
# string's (address, length, bytes per character). The header's size depends on Python's build.
DESCRIPTOR_WORDS = (OBJECT_HEADER + sizeof(ArrayObject)) // WORD
RESULT_WORDS = 2
