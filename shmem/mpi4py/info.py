"""`Info`, a mapping of hints."""

import operator
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

from shmem.mpi4py.constants import MAX_INFO_KEY, MAX_INFO_VAL
from shmem.mpi4py.errors import (
    ERR_ARG,
    ERR_INFO,
    ERR_INFO_KEY,
    ERR_INFO_NOKEY,
    ERR_INFO_VALUE,
    MPIException,
)
from shmem.mpi4py.handles import Handle, parse_string

__all__ = ["INFO_ENV", "INFO_NULL", "Info"]


def _parse_key(key: object) -> str:
    text = parse_string("key", key)
    if not 0 < len(text) < MAX_INFO_KEY:
        raise MPIException(ERR_INFO_KEY, f"key must have 1 to {MAX_INFO_KEY - 1} characters")
    return text


class Info(Handle, error_class=ERR_INFO):
    """The state is a dict. The mapping methods treat `INFO_NULL` as empty and immutable."""

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        info = cls._from_state({})
        info.update(() if items is None else items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        command, *arguments = args or [sys.executable]
        items = {"command": command, "argv": " ".join(arguments), "host": os.uname().nodename}
        return cls.Create({key: value[:MAX_INFO_VAL] for key, value in items.items() if value})

    def Dup(self) -> Self:
        return self._from_state(dict(self._get_state()))

    def Get(self, key: str) -> Any:
        return self._get_state().get(_parse_key(key))

    def Set(self, key: str, value: str) -> None:
        items, text = self._get_state(), parse_string("value", value)
        if len(text) > MAX_INFO_VAL:
            raise MPIException(ERR_INFO_VALUE, f"value has over {MAX_INFO_VAL} characters")
        items[_parse_key(key)] = text

    def Delete(self, key: str) -> None:
        if self._get_state().pop(_parse_key(key), None) is None:
            raise MPIException(ERR_INFO_NOKEY, repr(key))

    def Get_nkeys(self) -> int:
        return len(self._get_state())

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= operator.index(n) < self.Get_nkeys():
            raise MPIException(ERR_ARG, f"Get_nthkey: n is {n}, but there are {len(self)} keys")
        return self.keys()[n]

    def __reduce__(self) -> str | tuple[Any, ...]:
        return super().__reduce__() if self._is_predefined() else (self.Create, (self.items(),))

    def _get_items(self) -> dict[str, str]:
        return self._state or {}

    def __len__(self) -> int:
        return len(self._get_items())

    def __contains__(self, key: str) -> bool:
        return key in self._get_items()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        return self._get_items()[key]

    def __setitem__(self, key: str, value: str) -> None:
        self.update([(key, value)])

    def __delitem__(self, key: str) -> None:
        del self._get_items()[key]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self._get_items().get(key, default)

    def keys(self) -> list[str]:
        return list(self._get_items())

    def values(self) -> list[str]:
        return list(self._get_items().values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._get_items().items())

    def update(self, items: Any = (), **keywords: str) -> None:
        if not self:
            raise KeyError("INFO_NULL cannot hold a key")
        for key, value in dict(items, **keywords).items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        return self._get_items().pop(key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._get_items().popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self._from_state(None)

    def clear(self) -> None:
        self._get_items().clear()


INFO_NULL = Info._define("INFO_NULL", None)
INFO_ENV = Info._define("INFO_ENV", Info.Create_env()._state)


def parse_info(info: Info | None) -> dict[str, str]:
    """Return a copy of the items of an optional `info` argument."""
    return {} if info is None else dict(Info._check_type("info", info).items())
