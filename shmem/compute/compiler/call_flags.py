"""The flags that tell whether compiled code calls shmem.

They are LLVM attributes of each call site's variable. So they follow the call through overloads,
linking and Numba's cache, disappear with dead code, and do not affect the machine code.
"""

import llvmlite.binding as llvm
from llvmlite import ir

from shmem.native.ir_helpers import WORD_TYPE

_CALL, _COLLECTIVE = '"shmem-call"', '"shmem-collective"'


class CallSiteVariable(ir.GlobalVariable):
    """A zero-initialized internal word that marks `module` as calling shmem."""

    def __init__(self, module: ir.Module, name: str, is_collective: bool) -> None:
        super().__init__(module, WORD_TYPE, name)
        self.linkage, self.initializer = "internal", WORD_TYPE(0)
        self._flags = f"{_CALL} {_COLLECTIVE}" if is_collective else _CALL

    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf.insert(-1, f" {self._flags}")  # llvmlite has no API for attributes of variables


def get_call_flags(module: llvm.ModuleRef) -> tuple[bool, bool]:
    """Return whether `module` calls shmem, and whether it calls a collective."""
    flags = {flag.decode() for variable in module.global_variables for flag in variable.attributes}
    return _CALL in flags, _COLLECTIVE in flags
