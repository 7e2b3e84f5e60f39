"""The interface of mpi4py. Under `shmemrun --mpi4py`, `import mpi4py` gives this package."""

import os
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from shmem.bootstrap import mpi4py_alias

__all__ = ["MPI"]
__version__ = mpi4py_alias.VERSION

_BOOLEANS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}


@dataclass(repr=False)
class Rc:
    """The options of `mpi4py.rc`. A variable MPI4PY_RC_<NAME> overrides the option's value."""

    initialize: bool = True
    threads: bool = True
    thread_level: str = "multiple"
    finalize: bool | None = None
    fast_reduce: bool = True
    recv_mprobe: bool = True
    irecv_bufsz: int = 32768
    errors: str = "exception"

    def __setattr__(self, name: str, value: object) -> None:
        self(**{name: value})

    def __call__(self, **options: object) -> None:
        if unknown := options.keys() - {field.name for field in fields(self)}:
            raise TypeError(f"mpi4py.rc has no option {unknown.pop()!r}")
        vars(self).update(options)

    def __repr__(self) -> str:
        return "<mpi4py.rc>"

    def _get_option(self, name: str) -> Any:
        value = os.environ.get(f"MPI4PY_RC_{name.upper()}", getattr(self, name))
        if not isinstance(value, str):
            return value
        text = value.strip().lower()
        return int(text) if text.isdigit() else _BOOLEANS.get(text, text)


rc = Rc()


def get_config() -> dict[str, str]:
    """Return the build configuration, which is empty as in mpi4py's wheels."""
    return {}


def get_include() -> NoReturn:
    raise NotImplementedError("mpi4py.get_include: shmem has no C interface to compile against")


def profile(name: str, *, path: object = None) -> NoReturn:
    raise NotImplementedError("mpi4py.profile: shmem has no PMPI interface; use shmemrun --trace")
