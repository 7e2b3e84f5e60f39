"""The predefined datatypes, and the type codes that stand for them."""

import numpy as np

from shmem.mpi4py.datatype import Datatype, datatypes_by_code, datatypes_by_name
from shmem.mpi4py.datatype_base import DatatypeState
from shmem.mpi4py.layout import Layout, concatenate


def _define(name: str, layout: Layout, dtype: np.dtype, element_names: set[str]) -> Datatype:
    state = DatatypeState(layout, "NAMED", {}, [])
    state.base = datatypes_by_name[name] = Datatype._define(name, state)
    state.name, state.dtype, state.element_names = f"MPI_{name}", dtype, frozenset(element_names)
    state.is_committed = True
    if state.is_dense:
        state.dense_dtype = state.packed_dtype = dtype
    return datatypes_by_name[name]


def _define_scalar(name: str, code: str) -> Datatype:
    dtype = np.dtype({"c": "S1", "U": "U1"}.get(code, code))
    datatype = _define(name, Layout.from_dtype(dtype, dtype.alignment), dtype, {name})
    state = datatype._state
    state.code, state.typestr = code, dtype.str[1:]
    state.typechar = code if len(code) == 1 else dtype.char
    return datatype


def _define_pair(value: Datatype) -> Datatype:
    dtype = np.dtype([("value", value.dtype), ("index", INT.dtype)], align=True)
    layout = concatenate([value._get_layout(), INT._get_layout().shift(dtype.fields["index"][1])])  # type: ignore[index]
    name = str(value._constant_name)
    return _define(f"{name}_INT", layout.pad(), dtype, {name, "INT"})


DATATYPE_NULL = Datatype._define("DATATYPE_NULL", None)
# NumPy has no dtype for these, and MPI makes them optional.
BFLOAT16_T = LOGICAL16 = INTEGER16 = COMPLEX4 = DATATYPE_NULL

PACKED = _define_scalar("PACKED", "B")
BYTE = _define_scalar("BYTE", "B")
AINT = _define_scalar("AINT", "p")
OFFSET = _define_scalar("OFFSET", "p")
COUNT = _define_scalar("COUNT", "p")
CHAR = _define_scalar("CHAR", "c")
WCHAR = _define_scalar("WCHAR", "U")
SIGNED_CHAR = _define_scalar("SIGNED_CHAR", "b")
SHORT = SIGNED_SHORT = _define_scalar("SHORT", "h")
INT = SIGNED_INT = _define_scalar("INT", "i")
LONG = SIGNED_LONG = _define_scalar("LONG", "l")
LONG_LONG = SIGNED_LONG_LONG = _define_scalar("LONG_LONG", "q")
UNSIGNED_CHAR = _define_scalar("UNSIGNED_CHAR", "B")
UNSIGNED_SHORT = _define_scalar("UNSIGNED_SHORT", "H")
UNSIGNED = UNSIGNED_INT = _define_scalar("UNSIGNED", "I")
UNSIGNED_LONG = _define_scalar("UNSIGNED_LONG", "L")
UNSIGNED_LONG_LONG = _define_scalar("UNSIGNED_LONG_LONG", "Q")
FLOAT = FLOAT32_T = _define_scalar("FLOAT", "f")
DOUBLE = FLOAT64_T = _define_scalar("DOUBLE", "d")
LONG_DOUBLE = _define_scalar("LONG_DOUBLE", "g")
C_BOOL = BOOL = _define_scalar("C_BOOL", "b1")
INT8_T = SINT8_T = _define_scalar("INT8_T", "i1")
INT16_T = SINT16_T = _define_scalar("INT16_T", "i2")
INT32_T = SINT32_T = _define_scalar("INT32_T", "i4")
INT64_T = SINT64_T = _define_scalar("INT64_T", "i8")
UINT8_T = _define_scalar("UINT8_T", "u1")
UINT16_T = _define_scalar("UINT16_T", "u2")
UINT32_T = _define_scalar("UINT32_T", "u4")
UINT64_T = _define_scalar("UINT64_T", "u8")
FLOAT16_T = _define_scalar("FLOAT16_T", "e")
C_COMPLEX = C_FLOAT_COMPLEX = _define_scalar("C_COMPLEX", "F")
C_DOUBLE_COMPLEX = _define_scalar("C_DOUBLE_COMPLEX", "D")
C_LONG_DOUBLE_COMPLEX = _define_scalar("C_LONG_DOUBLE_COMPLEX", "G")
CXX_BOOL = _define_scalar("CXX_BOOL", "?")
CXX_FLOAT_COMPLEX = _define_scalar("CXX_FLOAT_COMPLEX", "F")
CXX_DOUBLE_COMPLEX = _define_scalar("CXX_DOUBLE_COMPLEX", "D")
CXX_LONG_DOUBLE_COMPLEX = _define_scalar("CXX_LONG_DOUBLE_COMPLEX", "G")
CHARACTER = _define_scalar("CHARACTER", "c")
LOGICAL = F_BOOL = _define_scalar("LOGICAL", "i")
INTEGER = F_INT = _define_scalar("INTEGER", "i")
REAL = F_FLOAT = _define_scalar("REAL", "f")
DOUBLE_PRECISION = F_DOUBLE = _define_scalar("DOUBLE_PRECISION", "d")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _define_scalar("COMPLEX", "F")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _define_scalar("DOUBLE_COMPLEX", "D")
LOGICAL1 = _define_scalar("LOGICAL1", "b1")
LOGICAL2 = _define_scalar("LOGICAL2", "i2")
LOGICAL4 = _define_scalar("LOGICAL4", "i4")
LOGICAL8 = _define_scalar("LOGICAL8", "i8")
INTEGER1 = _define_scalar("INTEGER1", "i1")
INTEGER2 = _define_scalar("INTEGER2", "i2")
INTEGER4 = _define_scalar("INTEGER4", "i4")
INTEGER8 = _define_scalar("INTEGER8", "i8")
REAL2 = _define_scalar("REAL2", "f2")
REAL4 = _define_scalar("REAL4", "f4")
REAL8 = _define_scalar("REAL8", "f8")
REAL16 = _define_scalar("REAL16", "f16")
COMPLEX8 = _define_scalar("COMPLEX8", "c8")
COMPLEX16 = _define_scalar("COMPLEX16", "c16")
COMPLEX32 = _define_scalar("COMPLEX32", "c32")

SHORT_INT = _define_pair(SHORT)
INT_INT = TWOINT = _define_pair(INT)
LONG_INT = _define_pair(LONG)
FLOAT_INT = _define_pair(FLOAT)
DOUBLE_INT = _define_pair(DOUBLE)
LONG_DOUBLE_INT = _define_pair(LONG_DOUBLE)

_typedict_c = {
    "?": C_BOOL, "b": SIGNED_CHAR, "h": SHORT, "i": INT, "l": LONG, "q": LONG_LONG,
    "B": UNSIGNED_CHAR, "H": UNSIGNED_SHORT, "I": UNSIGNED, "L": UNSIGNED_LONG,
    "Q": UNSIGNED_LONG_LONG, "f": FLOAT, "d": DOUBLE, "g": LONG_DOUBLE, "F": C_COMPLEX,
    "D": C_DOUBLE_COMPLEX, "G": C_LONG_DOUBLE_COMPLEX, "b1": C_BOOL, "i1": INT8_T, "i2": INT16_T,
    "i4": INT32_T, "i8": INT64_T, "u1": UINT8_T, "u2": UINT16_T, "u4": UINT32_T, "u8": UINT64_T,
    "f2": FLOAT16_T, "f4": FLOAT, "f8": DOUBLE, "f16": LONG_DOUBLE, "c8": C_COMPLEX,
    "c16": C_DOUBLE_COMPLEX, "c32": C_LONG_DOUBLE_COMPLEX,
}  # fmt: skip
_typedict_f = {
    "l": LOGICAL, "i": INTEGER, "r": REAL, "s": REAL, "d": DOUBLE_PRECISION, "c": COMPLEX,
    "z": DOUBLE_COMPLEX,
} | {
    name[0].lower() + str(datatype.size): datatype
    for name, datatype in datatypes_by_name.items()
    if name[-1].isdigit()
}  # fmt: skip
_typedict = datatypes_by_code
_typedict |= _typedict_c | {
    "e": FLOAT16_T, "Zf": C_COMPLEX, "Zd": C_DOUBLE_COMPLEX, "Zg": C_LONG_DOUBLE_COMPLEX,
    "n": COUNT, "N": UNSIGNED_LONG, "p": AINT, "P": UNSIGNED_LONG, "u": UINT16_T, "1u": UINT16_T,
}  # fmt: skip
_typedict |= dict.fromkeys(("c", "a", "S", "S1", "s", "1s"), CHAR)
_typedict |= dict.fromkeys(("U", "U1", "w", "1w"), WCHAR)
_typedict |= dict.fromkeys(("M", "M8", "m", "m8"), INT64_T)


def _typecode(datatype: Datatype) -> str | None:
    return datatype._state.code if datatype else None


def _typealign(datatype: Datatype) -> int | None:
    return datatype.dtype.alignment if datatype and datatype.dtype is not None else None
