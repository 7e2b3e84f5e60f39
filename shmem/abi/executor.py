"""The executor's instruction set, and the records through which Python drives it.

A program is an array of words: each instruction is its opcode, its number of operands, and the
operands. Every operand names a register. Constants are registers that nothing writes.
"""

from ctypes import Structure, c_int32, c_int64, c_uint32
from enum import IntEnum

from shmem.abi.layout import make_int64_fields


class Opcode(IntEnum):
    MULTIPLY_ADD = 0  # result, a, b, c: result = a * b + c
    MINIMUM = 1  # result, a, b
    MAXIMUM = 2  # result, a, b
    DIVIDE = 3  # result, a, b: both are non-negative
    LOAD = 4  # result, address
    STORE = 5  # address, value
    JUMP_IF_LESS = 6  # a, b, position
    COPY = 7  # target, source, nbytes, footprint: see ProgramBuilder.copy
    # comm, lag, first, stop (see `await_synchronization`), call, count, context, and the position
    # to resume at if the members' protocols differ
    SYNC = 8
    CALL = 9  # function, arguments...: returns 0, or a new reference to a Python exception
    WAIT = 10  # label, function, arguments...: calls it until the result is not 0
    HOST = 11  # step, arguments...: returns to Python to run the step
    STOP = 12
    VERIFY = 13  # comm, 0, 0, 0: completes the synchronizations that a lag left unverified
    NEXT = 14  # counter, stop, position: increments, and jumps if below `stop`. It never pauses
    ASSIGN_INDEXED = 15  # index, value, registers...: registers[index] = value


HEADER_WORDS = 2


class Status(IntEnum):
    """Why the executor returned. After any status but the first two, running it again resumes."""

    DONE = 0
    MISMATCH = 1
    WAITING = 2  # one wait has taken the whole time slice
    PAUSED = 3  # the time slice is over, but the program is making progress
    HOST = 4
    CALL_FAILED = 5
    RELEASE_GIL = 6  # a wait is too long to keep the GIL through


class Backoff(Structure):
    """The state of one wait, which spins, then yields, then sleeps."""

    _fields_ = make_int64_fields(
        "poll_count",
        "yield_start",  # when it stopped spinning; 0 before
        "doorbell_value",  # the doorbell's value once armed; 0 before
        "deadline",  # end of the time slice; 0 until a clock is read
        "holds_gil",
        "time_slice_ns",  # nanoseconds of a time slice that is shorter than usual; else 0
        "profiler",  # as when the wait began
        "start_time",  # only under the profiler
        "wait_count",  # waits completed so far: distinguishes one long wait from a series
    )


class ExecutionContext(Structure):
    """The complete state of one program's run."""

    _fields_ = make_int64_fields(
        "code",
        "registers",
        "arguments",  # the values of a CALL's, WAIT's or HOST's operands
        "position",
        "status",
        "detail",  # MISMATCH: the member. HOST: the number of operands. CALL_FAILED: the result
        "comm",  # of the SYNC that is posted but not complete, or 0
        "has_posted",  # whether peers have seen any of this run
        "backoff",
        "owner",  # the Python Executable
    )


class ProfilerState(Structure):
    _fields_ = make_int64_fields("observe_wait", "thread_key", "trace")


class FrameStart(Structure):
    _fields_ = make_int64_fields("time", "waited")


class Counters(Structure):
    """The totals of one block of one profiled frame."""

    _fields_ = make_int64_fields("ticks", "count", "waited")


class CallTableSlot(Structure):
    """One entry of the call table, an open-addressing hash table that the GIL guards."""

    _fields_ = make_int64_fields(
        "key",  # address of the words that identify the call; 0 in an empty slot
        "key_length",
        "binder",  # address of a CollectiveBinder or a CachedLaunch
        "program",  # a Python tuple that owns the key, the binder and all that they point to
    )


class CollectiveBinder(Structure):
    """How to check an eager collective's arguments and bind them to its program's registers."""

    _fields_ = make_int64_fields(
        "context",  # address of the program's ExecutionContext
        "comm",
        "itemsize",
        "target_blocks",  # blocks in the array; 0 if this PE does not use it
        "source_blocks",
        "allows_in_place",
        "own_block",  # in place, the source starts this many blocks into the target
        "max_packed",  # up to this count, strided or overlapping arrays go through copies
        "is_nested",  # the call is part of a kernel, which has waited for pending work already
        "min_fortran_bytes",  # from this size Fortran order is negotiated; 0 if never
        "negotiation",  # the ExecutionContext of that program; 0 until a call has needed it
        "table",  # from here on for alltoallv: the rows that its count arrays go into
        "count_mask",  # a bit for each count array that is not None
        "copy_counts",  # a Python function that returns the receive counts
    )


CALL_TABLE_SLOTS = 8192
# Added to `fast_path_blockers` per pending task of a stream or queue. Other reasons add 1.
PENDING_TASK = 1 << 24
STARTED = -1  # replaces the size of a call that is offloaded to a stream after it has started


class CollectiveRegisters(Structure):
    """The first registers of an eager collective's program."""

    _fields_ = make_int64_fields("target", "source", "nbytes", "target_rows", "source_rows")


class ArrayObject(Structure):
    """NumPy's PyArrayObject_fields, after the object header."""

    _fields_ = (
        ("data", c_int64),
        ("ndim", c_int32),
        ("shape", c_int64),
        ("strides", c_int64),
        ("base", c_int64),
        ("dtype", c_int64),
        ("flags", c_int32),
    )


class IntObject(Structure):
    """CPython's _PyLongValue, after the object header."""

    _fields_ = (("tag", c_int64), ("digit", c_uint32))


ONE_DIGIT_LIMIT = 2 << 3  # an int with a smaller `tag` has at most one digit
SIGN_MASK = 3  # of `tag`: 0 if positive, 1 if zero, 2 if negative
OBJECT_HEADER = object.__basicsize__
C_CONTIGUOUS = 0x0001
F_CONTIGUOUS = 0x0002
WRITEABLE = 0x0400
