"""Whether NumPy and shmem can be preloaded for a program.

A program is eligible only if it cannot affect those imports. The analysis is static and
conservative.
"""

import ast
import contextlib
import functools
import glob
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType

import shmem
from shmem.bootstrap import mpi4py_alias
from shmem.launcher.supervisor import Command

_KNOWN_MODULES = sys.stdlib_module_names | {"shmem", "numpy", "llvmlite", "zmq", "msgpack"}
_AFFECTS_IMPORTS = re.compile(
    r"environ|(put|unset)env|affinity|sys\.(path|meta_path|modules)|dlopenflags|CDLL|cdll"
    r"|from sys import|import sys as|importlib|runpy|addsitedir|__import__|\bexec\("
    r"|__lazy_modules__|set_lazy_imports|setrlimit|os\.(nice|setpriority)"
)
# The server also imports modules that NumPy and shmem do not. They would shadow a module of the
# same name in a directory that is added to the import path at any later time.
_CHANGES_IMPORT_PATH = re.compile(
    r"\bsys\.(path|meta_path)|from sys import[^\n]*(path|[*(\\])|\bsys as\b|addsitedir"
)
# Common modules that are slow to import, and that keep no state of the importing process.
_FORK_SAFE_MODULES = {"argparse", "csv", "decimal", "fractions", "json", "statistics", "unittest"}
_MPI4PY_RUNNERS = ("mpi4py", "mpi4py.run", "mpi4py.futures")  # `python -m RUNNER PROGRAM`
_MAX_SCANNED_MODULES = 200
_MAX_SOURCE_BYTES = 1 << 20


def is_program_eligible(command: Command) -> bool:
    return _evaluate_eligibility(lambda: _can_preload(command))


def list_preloadable_imports(command: Command) -> list[str]:
    """Return the modules that an eligible program begins by importing, and that are fork-safe."""
    arguments = command.argv[1:]
    del arguments[: 2 if count_program_words(command.argv) > 3 else 0]
    names = []
    with warnings.catch_warnings(action="ignore"):
        source = _read_program(arguments, command.directory or os.getcwd())[0][-1]
        module = ast.parse(source)
    for node in module.body[ast.get_docstring(module) is not None :]:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            break
        names += [] if node.is_lazy else _list_imported_names(node)
    return [
        name
        for name in names
        if name in _FORK_SAFE_MODULES
        or (name.startswith("shmem.kernels.") and _read_module_sources(name))
    ]


def is_import_path_eligible(path: list[str]) -> bool:
    prefixes = tuple(os.path.join(prefix, "") for prefix in (sys.prefix, sys.base_prefix))
    directories = {os.path.abspath(entry) for entry in path if not entry.startswith(prefixes)}
    return _evaluate_eligibility(
        lambda: not any(map(_has_shadowing_module, filter(os.path.isdir, directories)))
    )


def is_function_eligible(function: Callable[..., object]) -> bool:
    """Return whether the code of `function` does nothing that could affect an import.

    Its module is not scanned: it has run in this process, whose environment workers inherit.
    """
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return code is not None and not _AFFECTS_IMPORTS.search(_join_code_names(code))


def _join_code_names(code: CodeType) -> str:
    """Join the names of `code` in order of first use, so that `sys.path` usually stays intact."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return ".".join([*code.co_names, *map(_join_code_names, nested)])


def _evaluate_eligibility(condition: Callable[[], bool]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            hooks = _read_module_sources("sitecustomize") + _read_module_sources("usercustomize")
            return condition() and not any(map(_AFFECTS_IMPORTS.search, hooks))
    except Exception:  # finders and the parser raise many types; the PEs report the error
        return False


def is_current_interpreter(path: str) -> bool:
    # Virtual environments share the executable, and differ only in its directory.
    has_same_directory = os.path.dirname(path) == os.path.dirname(sys.executable)
    return has_same_directory and os.path.samefile(path, sys.executable)


def has_mpi4py_alias(command: Command) -> bool:
    return command.environment.get("PYTHONPATH", "").startswith(mpi4py_alias.DIRECTORY)


def count_program_words(argv: list[str]) -> int:
    """Return how many items of `argv`, a Python command without options, select the program."""
    if argv[1:2] == ["-m"] and argv[2:3] and argv[2] in _MPI4PY_RUNNERS:
        return 2 + count_program_words(argv[2:])
    return 3 if argv[1:2] in (["-c"], ["-m"]) else 2


def imports_mpi4py(command: Command) -> str:
    """Return the name of the main module of `command` if it imports mpi4py anywhere, else ""."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        arguments = command.argv[1:]
        if not re.fullmatch(r"python[\d.]*t?", os.path.basename(command.executable)):
            arguments = [command.executable]  # a script with a `#!` line, or else a parse error
        while re.fullmatch(r"-[^cm].*", arguments[0]):
            del arguments[: 2 if arguments[0] in ("-W", "-X") else 1]
        name = arguments[arguments[0] == "-m"]
        if name in _MPI4PY_RUNNERS:
            return name
        for source in _read_program(arguments, command.directory or os.getcwd())[0]:
            if "mpi4py" in source and "mpi4py" in _find_imports(ast.parse(source)):
                return "the program" if name == "-c" else name
    return ""


def _read_program(arguments: list[str], directory: str) -> tuple[list[str], str]:
    """Return the sources that `python *arguments` runs, and the first entry of its `sys.path`."""
    match arguments:
        case ["-c", code, *_]:
            return [code], directory
        case ["-m", module, *_]:
            return _read_module_sources(module, [directory, *sys.path]), directory
        case [script, *_] if not script.startswith("-"):
            script = os.path.realpath(os.path.join(directory, script))
            return [_read_source(script)], os.path.dirname(script)
    return [], directory


def _can_preload(command: Command) -> bool:
    own_environment = dict(os.environ)
    arguments, directory = command.argv[1:], command.directory or os.getcwd()
    aliases = {}
    if has_mpi4py_alias(command):
        own_environment |= mpi4py_alias.make_variables(own_environment, 0, 1)
        aliases = {"mpi4py": "shmem"}
        if arguments[0] == "-m" and arguments[1] in _MPI4PY_RUNNERS:
            if _has_shadowing_module(directory):
                return False
            del arguments[:2]
    has_same_path = command.environment.get("PYTHONPATH") == own_environment.get("PYTHONPATH")
    if not (is_current_interpreter(command.executable) and has_same_path):
        return False
    sources, directory = _read_program(arguments, directory)
    program = ast.Module([node for text in sources for node in ast.parse(text).body], [])
    prelude = ast.unparse(_get_import_prelude(program, {"numpy", "shmem"}, aliases))
    return (
        "shmem" in _find_imports(program, aliases)
        and _find_imports(_get_import_prelude(program, {"numpy"}), aliases) <= _KNOWN_MODULES
        and not _AFFECTS_IMPORTS.search(prelude)
        and not _has_shadowing_module(directory)
        and not _may_change_import_path(sources, directory)
        # Under -c, the import path contains the working directory, whichever it is.
        and not (arguments[0] == "-c" and "chdir" in sources[0])
    )


def _may_change_import_path(sources: list[str], directory: str) -> bool:
    """Scan `sources` and, transitively, the user's own packages that they import."""
    sources, seen = list(sources), {*_KNOWN_MODULES, "mpi4py", ""}
    for source in sources:  # the loop appends to it
        if _CHANGES_IMPORT_PATH.search(source):
            return True
        for name in _find_imports(ast.parse(source)) - seen:
            seen.add(name)
            spec = PathFinder.find_spec(name, [directory]) or importlib.util.find_spec(name)
            for path in _list_source_files(spec) if spec else ():
                if "/site-packages/" in path or "/dist-packages/" in path:
                    break
                if len(sources) == _MAX_SCANNED_MODULES:
                    return True
                sources.append(_read_source(path))
    return False


def _list_source_files(spec: ModuleSpec) -> Iterator[str]:
    """Yield the file of a module, or all files of a package."""
    if spec.submodule_search_locations is not None:
        for location in spec.submodule_search_locations:
            yield from glob.iglob(f"{glob.escape(location)}/**/*.py", recursive=True)
    elif spec.origin and spec.origin.endswith(".py"):
        yield spec.origin


def _read_module_sources(module: str, path: list[str] | None = None) -> list[str]:
    """Return the sources that `python -m module` runs, outermost first, without importing them."""
    sources, parts = [], [*module.split("."), "__main__"]
    for depth in range(len(parts)):
        name = ".".join(parts[: depth + 1])
        specs = (finder.find_spec(name, path) for finder in sys.meta_path)
        if (spec := next(filter(None, specs), None)) is None:
            return []
        if spec.origin:
            sources.append(_read_source(spec.origin))
        if spec.submodule_search_locations is None:
            break
        path = list(spec.submodule_search_locations)
    return sources


def _read_source(path: str) -> str:
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_SOURCE_BYTES:
        raise ValueError(f"{path} is not a regular file of at most {_MAX_SOURCE_BYTES} bytes")
    with open(path, encoding="utf-8-sig") as file:
        return file.read()


def _list_imported_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _find_imports(tree: ast.AST, aliases: Mapping[str, str] = frozendict()) -> set[str]:
    """Return the top-level names that `tree` imports. A relative import gives an empty name."""
    names = (name for node in ast.walk(tree) for name in _list_imported_names(node))
    return {aliases.get(top := name.partition(".")[0], top) for name in names}


def _get_import_prelude(
    program: ast.Module, modules: set[str], aliases: Mapping[str, str] = frozendict()
) -> ast.Module:
    """Return the shortest prefix of `program` that unconditionally imports all `modules`."""
    missing = set(modules)
    for index, node in enumerate(program.body):
        if isinstance(node, ast.Import | ast.ImportFrom) and not node.is_lazy:
            missing -= _find_imports(node, aliases)
        if not missing:
            return ast.Module(program.body[: index + 1], [])
    return program


def _has_shadowing_module(directory: str) -> bool:
    names = {entry.partition(".")[0] for entry in os.listdir(directory)} & _KNOWN_MODULES
    specs = (PathFinder.find_spec(name, [directory]) for name in names)
    return any(spec and spec.origin not in (None, shmem.__file__) for spec in specs)
