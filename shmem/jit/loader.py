"""The loader of machine code, which is compiled once per machine and loaded without Numba."""

import hashlib
import importlib.util
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import llvmlite.binding as llvm

from shmem.jit.object_cache import is_complete, read_or_build
from shmem.native.numba_settings import get_settings_suffix
from shmem.system.interrupts import defer_signals
from shmem.system.settings import load_settings

# The sources that machine code depends on.
_SOURCE_PATTERNS = ("abi/*.py", "compute/**/*.py", "jit/*.py", "native/**/*.py", "system/linux.py")
_lock = threading.RLock()
# The JIT unloads a library when its handle is dropped.
_libraries: list[llvm.ResourceTracker] = []
_library_numbers = itertools.count()  # the JIT never accepts a name twice, even after a failed link


@cache
def _get_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@cache
def _get_jit() -> llvm.LLJIT:
    _get_target_machine()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@cache
def _compute_fingerprint() -> str:
    """Return a hash of everything that the machine code depends on."""
    package = Path(__file__).parents[1]
    numba = importlib.util.find_spec("numba")
    assert numba and numba.origin
    sources = [
        *sorted(path for pattern in _SOURCE_PATTERNS for path in package.glob(pattern)),
        Path(numba.origin).with_name("_version.py"),
    ]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    python_abi = EXTENSION_SUFFIXES[0]  # builds of one version differ in their objects' layout
    digest.update(repr((cpu, llvm.llvm_version_info, python_abi)).encode())
    return digest.hexdigest()[:16]


@cache
def _get_cache_directory() -> Path:
    return Path(load_settings().cache_dir) / _compute_fingerprint()


def warm_up(load_core: Callable[[], object]) -> None:
    """Do the work of the first `load_library` call, and load the core if it is cached."""
    _get_jit()
    if is_cached("core"):
        load_core()
    _get_cache_directory.cache_clear()  # the program may yet change the setting


@defer_signals()  # here and below: an exception inside llvmlite can leave its lock held
def compile_module(
    module: llvm.ModuleRef, exports: Sequence[str], passes: Sequence[str] = ()
) -> bytes:
    """Optimize `module`, keeping only what `exports` need, and return its object code.

    `passes` replace LLVM's standard pipeline.
    """
    machine = _get_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exports:
            symbol.linkage = "internal"
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    manager = llvm.create_new_module_pass_manager() if passes else builder.getModulePassManager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)
    return bytes(machine.emit_object(module))


@defer_signals()
def link_object(code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> dict[str, int]:
    """Load object code for the life of the process, and return its exports' addresses."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        library = builder.link(_get_jit(), f"shmem{next(_library_numbers)}")
        _libraries.append(library)
    return {name: library[name] for name in exports}


@defer_signals()
def _get_object_path(name: str) -> Path:
    return _get_cache_directory() / f"{name}{get_settings_suffix()}.o"


def is_cached(name: str) -> bool:
    """Return False if the library `name` is missing from the cache or is being compiled."""
    return is_complete(_get_object_path(name))


def get_object(
    name: str,
    exports: Sequence[str],
    build: Callable[[], llvm.ModuleRef],
    passes: Sequence[str] = (),
) -> bytes:
    """Return the object code of the library `name`, calling `build` on a cache miss."""
    with _lock:
        return read_or_build(
            _get_object_path(name), lambda: compile_module(build(), exports, passes)
        )


def load_library(
    name: str,
    exports: Sequence[str],
    build: Callable[[], llvm.ModuleRef],
    imports: Mapping[str, int] = frozendict(),
) -> dict[str, int]:
    """Link `get_object`'s code, which may refer to the symbols of the process and to `imports`."""
    return link_object(get_object(name, exports, build), exports, imports)


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
