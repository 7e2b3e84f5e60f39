"""Grouping PEs by the fork server that can start them. The server itself is `sitecustomize`."""

import contextlib
import os
import sys
from collections.abc import Iterator

from shmem.launcher.forkserver import eligibility
from shmem.launcher.supervisor import Command, ForkServerSpec
from shmem.system.failure_report import REPORT_VARIABLE

_PER_PE_VARIABLES = ("RANK", "LOCAL_RANK", "SHMEM_PE", "PMI_RANK", REPORT_VARIABLE)
# With these variables, loading a library prints output or depends on the PE's CPU.
_LOADING_VARIABLES = {"PYTHONPROFILEIMPORTTIME", "PYTHONVERBOSE", "OMP_PLACES", "OMP_PROC_BIND"}
_COMMAND_MODULES = {"shmem-demo": "shmem.kernels.demos.cli", "shmem-bench": "shmem.bench.cli"}
_MAX_SHEBANG_BYTES = 256


def plan_program_servers(commands: dict[int, Command]) -> Iterator[ForkServerSpec]:
    """Yield a fork server for each eligible group of equivalent `commands`."""
    groups: dict[object, dict[int, Command]] = {}
    for pe, command in commands.items():
        command = _resolve_shebang(command)
        program = command.argv[: eligibility.count_program_words(command.argv)]
        variables = _get_shared_variables(command).items()
        key = command.executable, command.directory, *program, *variables
        groups.setdefault(key, {})[pe] = command
    for members in groups.values():
        first = next(iter(members.values()))
        if len(members) > 1 and eligibility.is_program_eligible(first):
            modules = [
                _COMMAND_MODULES.get(os.path.basename(first.argv[1])),
                "shmem.mpi4py.MPI" if eligibility.has_mpi4py_alias(first) else None,
                *eligibility.list_preloadable_imports(first),
            ]
            yield from _plan_servers(members, list(filter(None, modules)))


def plan_worker_servers(
    commands: dict[int, Command], modules: list[str]
) -> Iterator[ForkServerSpec]:
    """Yield fork servers that preload `modules`, if any, for workers with this `sys.path`."""
    if modules and len(commands) > 1 and eligibility.is_import_path_eligible(sys.path):
        yield from _plan_servers(commands, modules)


def _plan_servers(commands: dict[int, Command], modules: list[str]) -> Iterator[ForkServerSpec]:
    first = next(iter(commands.values()))
    has_lazy_imports = first.environment.get("PYTHON_LAZY_IMPORTS") == "all"
    if has_lazy_imports or _LOADING_VARIABLES & first.environment.keys():
        return
    environment = _get_shared_variables(first)
    path = filter(None, (os.path.dirname(__file__), environment.get("PYTHONPATH")))
    server = first._replace(environment=environment | {"PYTHONPATH": os.pathsep.join(path)})
    yield ForkServerSpec(server, modules, commands)


def _get_shared_variables(command: Command) -> dict[str, str]:
    variables = command.environment.items()
    return {name: value for name, value in variables if name not in _PER_PE_VARIABLES}


def _resolve_shebang(command: Command) -> Command:
    """Return `command` with the interpreter explicit if its `#!` line names this Python."""
    with contextlib.suppress(OSError, ValueError), open(command.executable, "rb") as file:
        line = os.fsdecode(file.readline(_MAX_SHEBANG_BYTES))
        python = line[2:].strip(" \n")
        if line.startswith("#!") and eligibility.is_current_interpreter(python):
            argv = [python, command.executable, *command.argv[1:]]
            return command._replace(argv=argv, executable=python)
    return command
