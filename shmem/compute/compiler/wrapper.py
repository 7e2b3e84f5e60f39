"""A user's function, compiled by Numba and wrapped in an entry point with the executor's ABI."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext

from shmem.compute.compiler import device_functions  # noqa: F401  # registers their overloads
from shmem.compute.compiler.call_flags import get_call_flags
from shmem.compute.compiler.cloning import FunctionCloner
from shmem.compute.compiler.memory_safety import pack_value_by_field
from shmem.compute.compiler.numba_runtime import ENVIRONMENT, can_link_with
from shmem.compute.compiler.read_only import can_get_writable_view, has_read_only_write
from shmem.compute.compiler.scalars import call_with_scalars
from shmem.compute.dependencies import KernelDependencies
from shmem.native.ir_helpers import WORD_TYPE
from shmem.native.numba_settings import override_attribute

_wrapper_ids = itertools.count()
# Programs hold raw addresses, so code stays for the life of the process.
_wrappers: list[KernelWrapper] = []


class KernelWrapper:
    """Compiles a kernel. The caller emits the entry point with `builder`, then calls `finish`."""

    def __init__(
        self, kernel: KernelDependencies, types: Sequence[Any], boundscheck: bool, **options: Any
    ) -> None:
        cloner = FunctionCloner(kernel, boundscheck)
        with override_attribute(BaseContext, "pack_value", pack_value_by_field):
            dispatcher = cloner.clone_function(kernel.root, **options)
            try:
                dispatcher.compile(tuple(types))
            except Exception as error:  # not all of Numba's compile errors are NumbaErrors
                raise TypeError(
                    f"kernel {kernel.name} cannot be compiled for "
                    f"({', '.join(map(str, types))}). It may use only what Numba's nopython mode "
                    f"supports. Numba reports:\n{error}"
                ) from None
        clones = cloner.dispatchers.values()
        results = [result for clone in clones for result in clone.overloads.values()]
        if any(map(has_read_only_write, results)):
            raise TypeError(f"kernel {kernel.name} writes to a read-only array")
        self.may_write_all = any(map(can_get_writable_view, results))
        self._is_fully_cloned = cloner.cloned_all
        self._compiled = compiled = dispatcher.overloads[tuple(types)]
        self.return_type = numba.types.unliteral(compiled.signature.return_type)
        self.context = compiled.target_context
        self._name = f"kernel_entry_{next(_wrapper_ids)}"
        self._library = self.context.codegen().create_library(self._name)
        self.module = self._library.create_ir_module(self._name)
        self._has_scalars = kernel.scalars is not None
        self._body = self._define_function(self._name + "_body" * self._has_scalars)
        self.builder = ir.IRBuilder(self._body.entry_basic_block)
        self.arguments = self._body.args[0]

    def _define_function(self, name: str) -> Any:
        function = ir.Function(self.module, ir.FunctionType(WORD_TYPE, [WORD_TYPE]), name)
        function.append_basic_block("entry")
        return function

    def load_word(self, address: Any, index: int) -> Any:
        pointer = self.builder.inttoptr(address, WORD_TYPE.as_pointer())
        return self.builder.load(self.builder.gep(pointer, [WORD_TYPE(index)]))

    def call(self, builder: Any, arguments: Sequence[Any]) -> Any:
        """Emit a call of the kernel. If it raises, the calling function returns the exception."""
        convention, signature = self.context.call_conv, self._compiled.signature
        callee = self.context.declare_function(self.module, self._compiled.fndesc)
        status, value = convention.call_function(
            builder, callee, signature.return_type, signature.args, arguments
        )
        with builder.if_then(status.is_error, likely=False):
            python = self.context.get_python_api(builder)
            gil = python.gil_ensure()
            convention.raise_error(builder, python, status)
            fetch_error = cgutils.get_or_insert_function(
                self.module, ir.FunctionType(python.pyobj, []), "PyErr_GetRaisedException"
            )
            error = builder.call(fetch_error, [])
            python.gil_release(gil)
            builder.ret(builder.ptrtoint(error, WORD_TYPE))
        return value

    def finish(self, load_scalars_address: Callable[[Any], Any]) -> None:
        """Link the code. `load_scalars_address(arguments)` locates the run-time scalars."""
        if self._has_scalars:
            wrapper = self._define_function(self._name)
            self.builder = builder = ir.IRBuilder(wrapper.entry_basic_block)
            address = load_scalars_address(wrapper.args[0])
            builder.ret(call_with_scalars(builder, self._body, wrapper.args[0], address))
        self._library.add_ir_module(self.module)
        self._library.add_linking_library(self._compiled.library)
        self.address: int = self._library.get_pointer_to_function(self._name)
        self._text: str = self._library.get_llvm_str()
        _wrappers.append(self)
        self.communicates, self.is_collective = get_call_flags(llvm.parse_assembly(self._text))

    def build_cache_module(self, name: str, imports: Mapping[str, int]) -> llvm.ModuleRef:
        """Return a module whose word `name` holds the entry's address, or 0 if it is not portable.

        A stored 0 lets the PEs compile in parallel, instead of one by one under the cache's lock.
        """
        has_flags = self.communicates or self.may_write_all  # the cache does not store these
        is_portable = self._is_fully_cloned and not (has_flags or self._library.has_dynamic_globals)
        if not (is_portable and can_link_with(llvm.parse_assembly(self._text), imports)):
            return llvm.parse_assembly(f"@{name} = constant ptr null")
        text = self._text
        if imports:
            pattern = r"^(@\S*NumbaEnv\S* = ).*global ptr null"
            text = re.sub(pattern, rf"\1internal constant ptr @{ENVIRONMENT}", text, flags=re.M)
            text += f"\n@{ENVIRONMENT} = external global i8"
        return llvm.parse_assembly(f"{text}\n@{name} = constant ptr @{self._name}")
