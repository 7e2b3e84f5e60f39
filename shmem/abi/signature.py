"""A call's signature: packed into the words of a SyncHeader, and formatted for error messages."""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shmem.abi.call_names import ALL_OPERATORS, CALLS, COUNT_FORMATS
from shmem.abi.layout import SyncHeader

# SyncHeader.call, from the low bits up: call, operator, root, dtype.
_OPERATOR_SHIFT, _ROOT_SHIFT, _DTYPE_SHIFT = 8, 13, 27
# SyncHeader.context, from the low bits up: protocol, variant, argument errors.
DIRECT_PROTOCOL, PUSH_PROTOCOL, NEGOTIATED_PROTOCOL = 1, 2, 3
PROTOCOL_MASK = 0b11
VARIANT_SHIFT = 2
ARGUMENT_ERRORS_SHIFT = 34


def hash_dtype(name: str) -> int:
    return zlib.crc32(name.encode())


@dataclass(frozen=True)
class Signature:
    """What all members must agree on, apart from the count."""

    call: str
    dtype: np.dtype | None = None
    operator: str | None = None
    root: int | None = None
    alignment: int | None = None  # an allocation has no root, so it takes that field

    def pack(self) -> int:
        word = CALLS.index(self.call)
        if self.operator is not None:
            word |= (1 + ALL_OPERATORS.index(self.operator)) << _OPERATOR_SHIFT
        if self.root is not None:
            word |= (1 + self.root) << _ROOT_SHIFT
        if self.alignment is not None:
            word |= self.alignment.bit_length() << _ROOT_SHIFT
        if self.dtype is not None:
            word |= hash_dtype(str(self.dtype)) << _DTYPE_SHIFT
        return word


@lru_cache(256)  # a graph describes each of its calls
def describe_call(call_word: int, count: int) -> str:
    """Format a call, for example as `allreduce(count=4, dtype=float32, op=sum)`."""
    call = CALLS[call_word % (1 << _OPERATOR_SHIFT)]
    operator = call_word % (1 << _ROOT_SHIFT) >> _OPERATOR_SHIFT
    root = call_word % (1 << _DTYPE_SHIFT) >> _ROOT_SHIFT
    dtype = call_word >> _DTYPE_SHIFT

    itemsizes = {np.dtype(code).name: np.dtype(code).itemsize for code in "?bBhHiIlLefdgFDG"}
    itemsizes["bfloat16"] = 2
    name = next((name for name in itemsizes if hash_dtype(name) == dtype), None)
    if call in COUNT_FORMATS:
        parts = [COUNT_FORMATS[call].format(count)]
    else:
        parts = [f"count={count // itemsizes[name]}" if name else f"{count} bytes"]
    if dtype:
        parts.append(f"dtype={name}" if name else f"a dtype with hash {dtype:x}")
    if operator:
        parts.append(f"op={ALL_OPERATORS[operator - 1]}")
    if root:
        parts.append(f"align={1 << root - 1}" if call == "allocate" else f"root={root - 1}")
    return f"{call}({', '.join(filter(None, parts))})"


def describe_mismatch(pe: int, local: SyncHeader, peer: int, remote: SyncHeader) -> str:
    members = sorted([(pe, local), (peer, remote)], key=lambda member: member[0])
    calls = " but ".join(
        f"PE {each} called {describe_call(header.call, header.count)}" for each, header in members
    )
    argument_errors = [header.context >> ARGUMENT_ERRORS_SHIFT for _, header in members]
    if argument_errors[0] != argument_errors[1]:
        advice = (
            f"Before that, PE {members[0][0]} had {argument_errors[0]} and PE {members[1][0]} had "
            f"{argument_errors[1]} calls on this team refused for bad arguments, so their "
            "call sequences differ. Fix the call that raised."
        )
    elif (local.call, local.count) == (remote.call, remote.count):
        advice = (
            "The calls belong to different graphs or prepared handles, or differ in repeat or "
            "stride, or the PEs have different SHMEM_* tuning settings. Replay the same graphs, "
            "and prepare and commit the same rounds, in the same order on every PE."
        )
    else:
        advice = "All members of a team must make the same calls in the same order."
    return f"{calls}. {advice}"
