"""`MPI.Status`, which compiled code fills in."""

import copyreg
import operator
import struct
from typing import Any

from shmem.abi.p2p import MessageStatus
from shmem.mpi4py.constants import ANY_SOURCE, ANY_TAG, UNDEFINED
from shmem.mpi4py.datatype import Datatype
from shmem.mpi4py.errors import ERR_COUNT, MPIException, add_unsupported
from shmem.mpi4py.predefined import BYTE

__all__ = ["Status"]

_PUBLIC_FIELDS = ("source", "tag", "error", "count", "cancelled")
_pack_fields = struct.Struct("5q").pack_into  # the first five of a MessageStatus


class Status(MessageStatus):
    """The `source`, `tag`, `error` and `count` in bytes of a message."""

    def __init__(self, status: Status | None = None) -> None:
        if status is None:
            self.source, self.tag = ANY_SOURCE, ANY_TAG
        else:
            check_status(status)
            self.__setstate__(status.__getstate__())

    def _clear(self) -> None:
        _pack_fields(self, 0, ANY_SOURCE, ANY_TAG, 0, 0, 0)

    def __getstate__(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _PUBLIC_FIELDS}

    def __setstate__(self, state: dict[str, int]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Status):
            return NotImplemented
        return self.__getstate__() == other.__getstate__()

    __hash__ = None  # type: ignore[assignment]

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Is_cancelled(self) -> bool:
        return bool(self.is_cancelled)

    def Set_cancelled(self, flag: bool) -> None:
        self.is_cancelled = bool(flag)

    cancelled = property(Is_cancelled, Set_cancelled)

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        if type(datatype) is not Datatype or (state := datatype._state) is None:
            state = Datatype._check_type("datatype", datatype)._get_state()
        if not (size := state.layout.size):
            return 0
        count = self.count
        return UNDEFINED if count % size else count // size

    def Get_elements(self, datatype: Datatype) -> int:
        return Datatype._check_type("datatype", datatype)._count_elements(self.count)

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        if operator.index(count) < 0:
            raise MPIException(ERR_COUNT, f"Set_elements: count must not be negative: {count}")
        self.count = Datatype._check_type("datatype", datatype)._count_bytes(count)

    def tomemory(self) -> memoryview:
        return memoryview(self).cast("B").cast("i")


add_unsupported(Status, "C handles", "py2f f2py")


def check_status(status: object) -> None:
    if not (status is None or isinstance(status, Status)):
        raise TypeError(f"status must be an MPI.Status or None, not {type(status).__name__}")
