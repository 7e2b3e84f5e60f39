"""The attributes and the names of communicators, datatypes and windows."""

import itertools
import operator
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from shmem.mpi4py.constants import KEYVAL_INVALID, MAX_OBJECT_NAME, WIN_MODEL
from shmem.mpi4py.errors import ERR_KEYVAL, ERR_OTHER, MPIException
from shmem.mpi4py.handles import Handle, parse_string

type Callback = Callable[[Any, int, Any], Any] | bool | None


class _Keyval(NamedTuple):
    kind: type[Handle]
    copy_fn: Callback
    delete_fn: Callback
    holds_integers: bool


_FIRST_USER_KEYVAL = WIN_MODEL + 1
_keyval_numbers = itertools.count(_FIRST_USER_KEYVAL)
_keyvals: dict[int, _Keyval] = {}


class AttributeState:
    def __init__(self, name: str = "") -> None:
        self.name = name
        self.attributes: dict[int, Any] = {}
        # The callbacks of the program's attributes, which outlive `Free_keyval`.
        self.keyvals: dict[int, _Keyval] = {}


class AttributeHolder(Handle):
    """A handle whose state is an `AttributeState`."""

    @classmethod
    def Create_keyval(
        cls, copy_fn: Callback = None, delete_fn: Callback = None, nopython: bool = False
    ) -> int:
        keyval = next(_keyval_numbers)
        _keyvals[keyval] = _Keyval(cls._kind, copy_fn, delete_fn, nopython)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        cls._get_keyval(keyval)
        del _keyvals[keyval]
        return KEYVAL_INVALID

    @classmethod
    def _get_keyval(cls, keyval: int) -> _Keyval:
        entry = _keyvals.get(operator.index(keyval))
        if entry is None or entry.kind is not cls._kind:
            raise MPIException(ERR_KEYVAL, f"{keyval} is not from {cls._get_kind()}.Create_keyval")
        return entry

    def Get_attr(self, keyval: int) -> Any:
        attributes = self._get_state().attributes
        if keyval not in attributes and not 0 <= operator.index(keyval) < _FIRST_USER_KEYVAL:
            self._get_keyval(keyval)
        return attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        state, entry = self._get_state(), self._get_keyval(keyval)
        value = operator.index(attrval) if entry.holds_integers else attrval
        self.Delete_attr(keyval)
        state.attributes[keyval], state.keyvals[keyval] = value, entry

    def Delete_attr(self, keyval: int) -> None:
        state = self._get_state()
        if keyval not in state.keyvals:
            self._get_keyval(keyval)
            return
        delete_fn, value = state.keyvals.pop(keyval).delete_fn, state.attributes.pop(keyval)
        if callable(delete_fn):
            self._run_callback(delete_fn, keyval, value)

    def _run_callback(self, callback: Callable[..., Any], keyval: int, value: Any) -> Any:
        try:
            return callback(self._from_state(self._state), keyval, value)
        except Exception as error:
            traceback.print_exception(error)
            code = int(error) if isinstance(error, MPIException) else ERR_OTHER
            raise MPIException(code, f"the callback of keyval {keyval} raised {error!r}") from error

    def _delete_attributes(self) -> None:
        keyvals = self._get_state().keyvals
        while keyvals:
            self.Delete_attr(next(reversed(keyvals)))

    def _copy_attributes(self, target: AttributeState) -> None:
        state = self._get_state()
        for keyval, entry in [*state.keyvals.items()]:
            value = state.attributes[keyval]
            if callable(entry.copy_fn):
                value = self._run_callback(entry.copy_fn, keyval, value)
            if entry.copy_fn and value is not NotImplemented:
                target.attributes[keyval], target.keyvals[keyval] = value, entry

    def Get_name(self) -> str:
        if self._state is None:
            return f"MPI_{self._get_kind().upper()}_NULL"
        return str(self._state.name)

    def Set_name(self, name: str) -> None:
        self._get_state().name = parse_string("name", name)[: MAX_OBJECT_NAME - 1]

    name = property(Get_name, Set_name)
