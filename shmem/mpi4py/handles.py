"""The base class of MPI's handles, and the parsing of their arguments."""

import copyreg
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from shmem.mpi4py.errors import MPIException, add_unsupported, unsupported

# The module in which pickle finds the constants, and which the public classes name as theirs.
PUBLIC_MODULE = "shmem.mpi4py.MPI"


class Handle:
    """A reference to a state. `Handle()` is the null handle, and `Handle(other)` an alias."""

    __slots__ = ("_state",)  # where compiled code finds it

    # These describe a direct kind of handle, such as Comm, and are shared by its subclasses.
    _kind: ClassVar[type[Handle]]
    _error_class: ClassVar[int]
    _constants: ClassVar[dict[int, Handle]]  # by the id of their state

    _state: Any
    _constant_name: str | None = None

    def __init_subclass__(cls, error_class: int | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if error_class is not None:
            cls._kind, cls._error_class, cls._constants = cls, error_class, {}
            add_unsupported(cls, "C handles", "py2f f2py toint fromint fromhandle")

    def __new__(cls, other: Handle | None = None) -> Self:
        handle = object.__new__(cls)
        handle._state = None if other is None else cls._check_type("the argument", other)._state
        return handle

    @classmethod
    def _from_state(cls, state: object) -> Self:
        handle = object.__new__(cls)
        handle._state = state
        return handle

    @classmethod
    def _define(cls, name: str, state: object) -> Self:
        """Return the constant `MPI.<name>`."""
        handle = cls._from_state(state)
        vars(handle).update(_constant_name=name, __module__=PUBLIC_MODULE)
        cls._constants.setdefault(id(state), handle)
        return handle

    @classmethod
    def _get_kind(cls) -> str:
        return cls._kind.__name__.removesuffix("Base")

    @classmethod
    def _check_type(cls, name: str, value: Any) -> Self:
        if not isinstance(value, cls._kind):
            raise TypeError(f"{name} must be an MPI.{cls._get_kind()}, not {type(value).__name__}")
        return value  # type: ignore[return-value]

    def _get_state(self) -> Any:
        if self._state is None:
            detail = f"the MPI.{self._get_kind()} is a null handle, or was freed"
            raise MPIException(self._error_class, detail)
        return self._state

    def _release(self) -> None:
        if self._constant_name is None:
            self._state = None

    def _is_predefined(self) -> bool:
        return id(self._state) in self._constants

    def __bool__(self) -> bool:
        return self._state is not None

    def __eq__(self, other: object) -> bool:
        return self._state is other._state if isinstance(other, self._kind) else NotImplemented

    def __hash__(self) -> int:
        return id(self._state)

    def __repr__(self) -> str:
        constant = self._constants.get(id(self._state))
        name = constant._constant_name if constant is not None else f"object at {id(self):#x}"
        return f"<mpi4py.MPI.{type(self).__name__} {name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if not self._is_predefined():
            raise ValueError(f"cannot serialize an MPI.{self._get_kind()} that is not predefined")
        constant = self._constants[id(self._state)]
        return self._constant_name or (copyreg.__newobj__, (type(self), constant))  # type: ignore[attr-defined]

    @property
    def handle(self) -> int:
        return unsupported(f"{self._get_kind()}.handle", "C handles")()

    def Free(self) -> None:
        self._get_state()
        self._release()

    def free(self) -> None:
        """Call `Free` unless the handle is null or predefined."""
        if self._state is None or self._is_predefined():
            self._release()
        else:
            self.Free()


def parse_integers(values: Iterable[Any], count: int | None = None) -> list[int]:
    """Return `values` as a list of integers, of which there must be `count`."""
    if hasattr(values, "tolist"):  # much faster than iterating over an array
        values = values.tolist()
    integers = list(map(operator.index, values))
    if count is not None and len(integers) != count:
        raise ValueError(f"expecting {count} items, got {len(integers)}")
    return integers


def parse_string(name: str, value: object) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value if isinstance(value, str) else value.decode()
