"""`python -m mpi4py`. An uncaught exception or a failing exit status ends the job in any case."""

import argparse
import ast
import os
import runpy
import sys
from contextlib import suppress
from typing import Any

from shmem.bootstrap import mpi4py_alias
from shmem.mpi4py import __version__, rc
from shmem.mpi4py.constants import SUBVERSION, VERSION
from shmem.system.version import __version__ as shmem_version

_INFORMATION = {
    "version": f"mpi4py {__version__}",
    "prefix": os.path.dirname(__file__),
    "mpi-library": os.path.dirname(os.path.dirname(__file__)),
    "mpi-std-version": f"MPI {VERSION}.{SUBVERSION}",
    "mpi-lib-version": f"shmem {shmem_version}",
}
USAGE = "%(prog)s [options] (FILE | -m MODULE | -c CODE | -) [ARGUMENT ...]"


def run_command_line(args: list[str] | None = None) -> None:
    """Run `args`, by default this process's arguments, as the `python` command would."""
    match sys.argv[1:] if args is None else args:
        case ["-m", module, *arguments]:
            sys.argv[:] = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *arguments]:
            _run_source(source, "<string>", ["-c", *arguments])
        case ["-", *arguments]:
            _run_source(sys.stdin.read(), "<stdin>", ["-", *arguments])
        case [path, *arguments] if not path.startswith("-"):
            sys.argv[:] = [path, *arguments]
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(path))
            runpy.run_path(path, run_name="__main__")
        case _:
            sys.exit("usage: " + USAGE % {"prog": "python -m mpi4py"})


def _run_source(source: str, filename: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    module = sys.modules["__main__"] = type(sys)("__main__")
    exec(compile(source, filename, "exec"), vars(module))


def set_abort_status(status: object) -> None:
    """Do nothing: the launcher ends the job when a PE exits with a failing status."""


def _parse_rc_options(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, _, value in (entry.partition("=") for entry in text.split(",")):
        if not (name and value):
            raise argparse.ArgumentTypeError(f"expected KEY=VALUE[,KEY=VALUE...], got {text!r}")
        options[name] = value
        with suppress(ValueError, SyntaxError):
            options[name] = ast.literal_eval(value)
    return options


def main() -> None:
    parser = argparse.ArgumentParser("python -m mpi4py", USAGE, allow_abbrev=False)
    for name, text in _INFORMATION.items():
        parser.add_argument(f"--{name}", f"-{name}", action="version", version=text, help=text)
    parser.add_argument(
        "-rc", "--rc", type=_parse_rc_options, action="append", default=[], help="set mpi4py.rc"
    )
    arguments, end = sys.argv[1:], 0
    while arguments[end:] and arguments[end][:1] == "-" and arguments[end] not in ("-m", "-c", "-"):
        end += 2 if arguments[end] in ("-rc", "--rc") else 1
    for options in parser.parse_args(arguments[:end]).rc:
        rc(**options)
    mpi4py_alias.activate()
    run_command_line(arguments[end:])
