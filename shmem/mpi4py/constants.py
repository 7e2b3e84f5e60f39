"""The constants of MPI. Programs may rely on their identity only, not on their values."""

import ctypes

VERSION, SUBVERSION = 3, 1

UNDEFINED = -32766
ANY_SOURCE = ANY_TAG = -1
PROC_NULL = -2
ROOT = -4
MAX_TAG = (1 << 31) - 1  # the value of the attribute TAG_UB
BSEND_OVERHEAD = 128

IDENT, CONGRUENT, SIMILAR, UNEQUAL = range(4)
CART, GRAPH, DIST_GRAPH = range(1, 4)
UNWEIGHTED, WEIGHTS_EMPTY = 2, 3
COMM_TYPE_SHARED, COMM_TYPE_HW_GUIDED, COMM_TYPE_HW_UNGUIDED, COMM_TYPE_RESOURCE_GUIDED = range(4)
THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = range(4)

KEYVAL_INVALID = -1
TAG_UB, HOST, IO, WTIME_IS_GLOBAL, APPNUM, LASTUSEDCODE, UNIVERSE_SIZE = range(7)
WIN_BASE, WIN_SIZE, WIN_DISP_UNIT, WIN_CREATE_FLAVOR, WIN_MODEL = range(7, 12)
WIN_FLAVOR = WIN_CREATE_FLAVOR

WIN_FLAVOR_CREATE, WIN_FLAVOR_ALLOCATE, WIN_FLAVOR_DYNAMIC, WIN_FLAVOR_SHARED = range(1, 5)
WIN_UNIFIED, WIN_SEPARATE = range(2)
LOCK_EXCLUSIVE, LOCK_SHARED = 1, 2
MODE_NOCHECK, MODE_NOPRECEDE, MODE_NOPUT, MODE_NOSTORE, MODE_NOSUCCEED = 1, 2, 4, 8, 16

MODE_CREATE, MODE_RDONLY, MODE_WRONLY, MODE_RDWR, MODE_DELETE_ON_CLOSE = 1, 2, 4, 8, 16
MODE_UNIQUE_OPEN, MODE_EXCL, MODE_APPEND, MODE_SEQUENTIAL = 32, 64, 128, 256
SEEK_SET, SEEK_CUR, SEEK_END = 600, 602, 604
DISPLACEMENT_CURRENT = DISP_CUR = -54278278

ORDER_C, ORDER_FORTRAN = range(2)
ORDER_F = ORDER_FORTRAN
TYPECLASS_INTEGER, TYPECLASS_REAL, TYPECLASS_COMPLEX, TYPECLASS_LOGICAL = range(1, 5)
DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC, DISTRIBUTE_NONE = range(3)
DISTRIBUTE_DFLT_DARG = -1
COMBINER_NAMED, COMBINER_DUP, COMBINER_CONTIGUOUS, COMBINER_VECTOR, COMBINER_HVECTOR = range(5)
COMBINER_INDEXED, COMBINER_HINDEXED, COMBINER_INDEXED_BLOCK, COMBINER_HINDEXED_BLOCK = range(5, 9)
COMBINER_STRUCT, COMBINER_SUBARRAY, COMBINER_DARRAY, COMBINER_RESIZED = range(9, 13)
COMBINER_F90_REAL, COMBINER_F90_COMPLEX, COMBINER_F90_INTEGER, COMBINER_VALUE_INDEX = range(13, 17)

F_SOURCE, F_TAG, F_ERROR = range(3)
F_STATUS_SIZE = 6

MAX_PROCESSOR_NAME = MAX_ERROR_STRING = MAX_LIBRARY_VERSION_STRING = MAX_INFO_KEY = 256
MAX_PORT_NAME = MAX_INFO_VAL = MAX_PSET_NAME_LEN = MAX_STRINGTAG_LEN = 1024
MAX_OBJECT_NAME = MAX_DATAREP_STRING = 128


class _SpecialAddress:
    """A singleton that stands for a buffer, and compares equal to its address."""

    _name: str
    _address: int

    def __index__(self) -> int:
        return self._address

    def __bool__(self) -> bool:
        return bool(self._address)

    def __hash__(self) -> int:
        return self._address

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) or (isinstance(other, int) and other == self._address)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview((ctypes.c_ubyte * 0).from_address(self._address))

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


class BottomType(_SpecialAddress):
    _name, _address = "BOTTOM", 0


class InPlaceType(_SpecialAddress):
    _name, _address = "IN_PLACE", 1


class BufferAutomaticType(_SpecialAddress):
    _name, _address = "BUFFER_AUTOMATIC", 2


BOTTOM = BottomType()
IN_PLACE = InPlaceType()
BUFFER_AUTOMATIC = BufferAutomaticType()
