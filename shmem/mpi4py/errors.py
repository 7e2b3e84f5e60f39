"""MPI's error classes and codes, its exception, and the error for unsupported calls."""

import operator
from collections.abc import Callable
from functools import total_ordering
from typing import Any, NoReturn

_classes: dict[int, int] = {}  # by error code
_strings: dict[int, str] = {}


def _add_class(description: str) -> int:
    code = len(_classes)
    _classes[code], _strings[code] = code, description
    return code


SUCCESS = _add_class("MPI_SUCCESS: no error")
ERR_BUFFER = _add_class("MPI_ERR_BUFFER: invalid buffer")
ERR_COUNT = _add_class("MPI_ERR_COUNT: invalid count")
ERR_TYPE = _add_class("MPI_ERR_TYPE: invalid datatype")
ERR_TAG = _add_class("MPI_ERR_TAG: invalid tag")
ERR_COMM = _add_class("MPI_ERR_COMM: invalid communicator")
ERR_RANK = _add_class("MPI_ERR_RANK: invalid rank")
ERR_REQUEST = _add_class("MPI_ERR_REQUEST: invalid request")
ERR_ROOT = _add_class("MPI_ERR_ROOT: invalid root")
ERR_GROUP = _add_class("MPI_ERR_GROUP: invalid group")
ERR_OP = _add_class("MPI_ERR_OP: invalid reduction operator")
ERR_TOPOLOGY = _add_class("MPI_ERR_TOPOLOGY: invalid topology")
ERR_DIMS = _add_class("MPI_ERR_DIMS: invalid dimensions")
ERR_ARG = _add_class("MPI_ERR_ARG: invalid argument")
ERR_UNKNOWN = _add_class("MPI_ERR_UNKNOWN: unknown error")
ERR_TRUNCATE = _add_class("MPI_ERR_TRUNCATE: message truncated")
ERR_OTHER = _add_class("MPI_ERR_OTHER: other error")
ERR_INTERN = _add_class("MPI_ERR_INTERN: internal error")
ERR_IN_STATUS = _add_class("MPI_ERR_IN_STATUS: error code in status")
ERR_PENDING = _add_class("MPI_ERR_PENDING: pending request")
ERR_KEYVAL = _add_class("MPI_ERR_KEYVAL: invalid keyval")
ERR_NO_MEM = _add_class("MPI_ERR_NO_MEM: out of memory")
ERR_INFO = _add_class("MPI_ERR_INFO: invalid info object")
ERR_INFO_KEY = _add_class("MPI_ERR_INFO_KEY: invalid info key")
ERR_INFO_VALUE = _add_class("MPI_ERR_INFO_VALUE: invalid info value")
ERR_INFO_NOKEY = _add_class("MPI_ERR_INFO_NOKEY: unknown info key")
ERR_ERRHANDLER = _add_class("MPI_ERR_ERRHANDLER: invalid error handler")
ERR_WIN = _add_class("MPI_ERR_WIN: invalid window")
ERR_BASE = _add_class("MPI_ERR_BASE: invalid base address")
ERR_SIZE = _add_class("MPI_ERR_SIZE: invalid size")
ERR_DISP = _add_class("MPI_ERR_DISP: invalid displacement")
ERR_ASSERT = _add_class("MPI_ERR_ASSERT: invalid assertion")
ERR_LOCKTYPE = _add_class("MPI_ERR_LOCKTYPE: invalid lock type")
ERR_RMA_CONFLICT = _add_class("MPI_ERR_RMA_CONFLICT: conflicting window accesses")
ERR_RMA_SYNC = _add_class("MPI_ERR_RMA_SYNC: invalid window synchronization")
ERR_RMA_RANGE = _add_class("MPI_ERR_RMA_RANGE: access outside the window")
ERR_RMA_ATTACH = _add_class("MPI_ERR_RMA_ATTACH: memory cannot be attached")
ERR_RMA_SHARED = _add_class("MPI_ERR_RMA_SHARED: memory cannot be shared")
ERR_RMA_FLAVOR = _add_class("MPI_ERR_RMA_FLAVOR: invalid window flavor")
ERR_NOT_SAME = _add_class("MPI_ERR_NOT_SAME: collective arguments differ")
ERR_UNSUPPORTED_OPERATION = _add_class("MPI_ERR_UNSUPPORTED_OPERATION: unsupported operation")
ERR_UNSUPPORTED_DATAREP = _add_class("MPI_ERR_UNSUPPORTED_DATAREP: unsupported data representation")
ERR_CONVERSION = _add_class("MPI_ERR_CONVERSION: data conversion failed")
ERR_VALUE_TOO_LARGE = _add_class("MPI_ERR_VALUE_TOO_LARGE: value too large")
# No call reports these, since they belong to unsupported features.
ERR_FILE, ERR_BAD_FILE, ERR_NO_SUCH_FILE, ERR_FILE_EXISTS, ERR_FILE_IN_USE, ERR_AMODE = (
    _add_class("invalid file or file mode") for _ in range(6)
)
ERR_ACCESS, ERR_READ_ONLY, ERR_NO_SPACE, ERR_QUOTA, ERR_IO, ERR_DUP_DATAREP = (
    _add_class("I/O error") for _ in range(6)
)
ERR_SPAWN, ERR_PORT, ERR_SERVICE, ERR_NAME, ERR_SESSION, ERR_ABI = (
    _add_class("process management error") for _ in range(6)
)
ERR_PROC_ABORTED, ERR_PROC_FAILED, ERR_PROC_FAILED_PENDING, ERR_REVOKED = (
    _add_class("process failure") for _ in range(4)
)
ERR_LASTCODE = _add_class("MPI_ERR_LASTCODE: last predefined error code")


@total_ordering
class MPIException(RuntimeError):
    """`MPI.Exception`: an error code, to which it compares equal, and the cause in words."""

    def __init__(self, ierr: int = SUCCESS, detail: str = "", /) -> None:
        super().__init__(ERR_UNKNOWN if (code := operator.index(ierr)) < 0 else code)
        self._detail = detail

    def Get_error_code(self) -> int:
        return int(self.args[0])

    def Get_error_class(self) -> int:
        return Get_error_class(self.args[0])

    def Get_error_string(self) -> str:
        description = _strings.get(self.args[0], "" if self.args[0] in _classes else repr(self))
        return f"{description}: {self._detail}" if self._detail else description

    error_code = property(Get_error_code)
    error_class = property(Get_error_class)
    error_string = property(Get_error_string)
    __index__ = Get_error_code
    __str__ = Get_error_string

    def __bool__(self) -> bool:
        return int(self) != SUCCESS

    def __hash__(self) -> int:
        return int(self)

    def __eq__(self, other: object) -> bool:
        return int(self) == other

    def __lt__(self, other: int) -> bool:
        return int(self) < other

    def __repr__(self) -> str:
        return f"MPI.Exception({int(self)})"


def unsupported(name: str, feature: str = "this call") -> Callable[..., NoReturn]:
    """Return a function that stands for the call `name`, and raises."""

    def raise_unsupported(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"MPI.{name}: shmem's mpi4py interface does not have {feature}")

    return raise_unsupported


def add_unsupported(cls: type, feature: str, names: str) -> None:
    """Give `cls` a method that raises for each of the space-separated `names`."""
    for name in names.split():
        setattr(
            cls,
            name,
            staticmethod(unsupported(f"{cls.__name__.removesuffix('Base')}.{name}", feature)),
        )


def get_last_used_code() -> int:
    return max(_classes.values())


def Get_error_class(errorcode: int) -> int:
    if operator.index(errorcode) not in _classes:
        raise MPIException(ERR_ARG, f"errorcode {errorcode} does not exist")
    return _classes[operator.index(errorcode)]


def Get_error_string(errorcode: int) -> str:
    Get_error_class(errorcode)
    return _strings.get(operator.index(errorcode), "")


def Add_error_class() -> int:
    code = max(_classes) + 1
    _classes[code] = code
    return code


def Add_error_code(errorclass: int) -> int:
    code = max(_classes) + 1
    _classes[code] = Get_error_class(errorclass)
    return code


def _check_user_code(errorcode: int) -> None:
    if errorcode <= ERR_LASTCODE or errorcode not in _classes:
        raise MPIException(ERR_ARG, f"errorcode {errorcode} was not added by the program")


def Add_error_string(errorcode: int, string: str) -> None:
    _check_user_code(errorcode)
    _strings[errorcode] = string


def Remove_error_string(errorcode: int) -> None:
    _check_user_code(errorcode)
    _strings.pop(errorcode, None)


def Remove_error_code(errorcode: int) -> None:
    _check_user_code(errorcode)
    if errorcode in _strings or list(_classes.values()).count(errorcode) > 1:
        raise MPIException(ERR_ARG, f"errorcode {errorcode} still has a string, or codes")
    del _classes[errorcode]


def Remove_error_class(errorclass: int) -> None:
    Remove_error_code(errorclass)
