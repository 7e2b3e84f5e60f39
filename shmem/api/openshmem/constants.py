"""OpenSHMEM's constants, as enums and under their flat names."""

from enum import IntEnum, IntFlag, StrEnum

from shmem.abi.rma import Atomic, Comparison

MAJOR_VERSION, MINOR_VERSION = 1, 6
VENDOR_STRING = "shmem"


class THREAD(IntEnum):
    """Levels of thread support. MULTIPLE is always provided."""

    SINGLE = 0
    FUNNELED = 1
    SERIALIZED = 2
    MULTIPLE = 3


class CTX(IntFlag):
    """Hints about a context's use. They have no effect."""

    PRIVATE = 1
    SERIALIZED = 2
    NOSTORE = 4


class SESSION(IntFlag):
    """Hints about the calls of a session. They have no effect."""

    BATCH = 1


class MALLOC(IntFlag):
    """Hints about an allocation's use. They have no effect."""

    ATOMICS_REMOTE = 1
    SIGNAL_REMOTE = 2


class SIGNAL(IntEnum):
    """The update operations on a signal."""

    SET = Atomic.SET
    ADD = Atomic.ADD


class CMP(IntEnum):
    """The comparison operators of waits and tests."""

    EQ = Comparison.EQ
    NE = Comparison.NE
    GT = Comparison.GT
    LE = Comparison.LE
    LT = Comparison.LT
    GE = Comparison.GE


class AMO(StrEnum):
    """The operations of `atomic_op`."""

    SET = "set"
    INC = "inc"
    ADD = "add"
    AND = "and"
    OR = "or"
    XOR = "xor"


class OP(StrEnum):
    """The operators of `reduce`."""

    AND = "and"
    OR = "or"
    XOR = "xor"
    MAX = "max"
    MIN = "min"
    SUM = "sum"
    PROD = "prod"


THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = THREAD
CTX_PRIVATE, CTX_SERIALIZED, CTX_NOSTORE = CTX
CTX_SESSION_BATCH = SESSION.BATCH
MALLOC_ATOMICS_REMOTE, MALLOC_SIGNAL_REMOTE = MALLOC
SIGNAL_SET, SIGNAL_ADD = SIGNAL
CMP_EQ, CMP_NE, CMP_GT, CMP_LE, CMP_LT, CMP_GE = CMP
AMO_SET, AMO_INC, AMO_ADD, AMO_AND, AMO_OR, AMO_XOR = AMO
OP_AND, OP_OR, OP_XOR, OP_MAX, OP_MIN, OP_SUM, OP_PROD = OP

__all__ = [
    "AMO", "AMO_ADD", "AMO_AND", "AMO_INC", "AMO_OR", "AMO_SET", "AMO_XOR", "CMP", "CMP_EQ",
    "CMP_GE", "CMP_GT", "CMP_LE", "CMP_LT", "CMP_NE", "CTX", "CTX_NOSTORE", "CTX_PRIVATE",
    "CTX_SERIALIZED", "CTX_SESSION_BATCH", "MAJOR_VERSION", "MALLOC", "MALLOC_ATOMICS_REMOTE",
    "MALLOC_SIGNAL_REMOTE", "MINOR_VERSION", "OP", "OP_AND", "OP_MAX", "OP_MIN", "OP_OR", "OP_PROD",
    "OP_SUM", "OP_XOR", "SESSION", "SIGNAL", "SIGNAL_ADD", "SIGNAL_SET", "THREAD",
    "THREAD_FUNNELED", "THREAD_MULTIPLE", "THREAD_SERIALIZED", "THREAD_SINGLE", "VENDOR_STRING",
]  # fmt: skip
