"""The command and the variables of a PE's program."""

import os
import sys
lazy import shutil
lazy import sysconfig


class LaunchError(Exception):
    """The job cannot start."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def expand_placeholders(command: list[str], pe: int, n_pes: int, address: str) -> list[str]:
    """Replace the placeholders in `command`. Other braces, as in JSON, are left unchanged."""
    values = {"{pe}": str(pe), "{n_pes}": str(n_pes), "{ipport}": address, "{:}": ":"}
    for placeholder, value in values.items():
        command = [argument.replace(placeholder, value) for argument in command]
    return command


def resolve_command(
    command: list[str], directory: str | None, path: str | None
) -> tuple[list[str], str]:
    """Return the argv and executable of `command`. Searches `directory` before the cwd."""
    name, path = command[0], os.defpath if path is None else path
    candidates = [os.path.join(parent, name) for parent in (directory or "", "")]
    file = next(map(os.path.abspath, filter(os.path.isfile, candidates)), None)
    if name.lower().endswith(".py"):
        if file := file or shutil.which(name, os.R_OK, path):
            return [sys.executable, os.path.abspath(file), *command[1:]], sys.executable
        raise LaunchError(f"{name}: no such Python file", 127)
    # The environment's own commands are found even if it was never activated.
    path += os.pathsep + sysconfig.get_path("scripts")
    if os.sep not in name and (executable := shutil.which(name, path=path)):
        return command, os.path.abspath(executable)
    if file is None:
        raise LaunchError(f"{name}: no such program", 127)
    if not os.access(file, os.X_OK):
        raise LaunchError(f"{name} is neither executable nor a .py file", 126)
    return [file, *command[1:]], file
