"""The part of the pickle format that `pickler` writes and `unpickler` reads."""

import pickle

NONE, TRUE, FALSE = pickle.NONE + pickle.NEWTRUE + pickle.NEWFALSE
MARK, STOP, GLOBAL, REDUCE = pickle.MARK + pickle.STOP + pickle.GLOBAL + pickle.REDUCE
BYTE, LONG, FLOAT = pickle.BININT1 + pickle.LONG1 + pickle.BINFLOAT
STRING, BYTES, BYTEARRAY = pickle.BINUNICODE + pickle.BINBYTES + pickle.BYTEARRAY8
TUPLE, LIST, DICT = pickle.TUPLE + pickle.LIST + pickle.DICT
TUPLE1, TUPLE3 = pickle.TUPLE1 + pickle.TUPLE3
# Sequences of up to 8 bytes, as words.
PROTOCOL = int.from_bytes(pickle.PROTO + b"\5", "little")
NUMPY = int.from_bytes(pickle.GLOBAL + b"numpy\n", "little")
NDARRAY, FLOAT64, INT64 = (
    int.from_bytes(name, "little") for name in (b"ndarray\n", b"float64\n", b"int64\n")
)
MAX_STACK_DEPTH = 2048  # of the unpickler
