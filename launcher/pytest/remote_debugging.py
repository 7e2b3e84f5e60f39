"""pytest's `--pdb`, `--trace` and `--pdbcls` on a PE."""

import pkgutil
from typing import Any

import pytest
from _pytest._io import TerminalWriter

from shmem.launcher.debugger import Debugger, borrow_terminal
from shmem.launcher.terminal_server import Release
from shmem.system.debug_pause import read_resume_time
from shmem.system.errors import PeerError
from shmem.system.user_frames import link_entries


def create_debugger(config: pytest.Config) -> Debugger:
    if class_path := config.option.usepdb_cls:
        return type("Debugger", (Debugger, pkgutil.resolve_name(":".join(class_path))), {})()
    return Debugger()


def run_post_mortem(config: pytest.Config, error: BaseException, report: Any, frames: Any) -> None:
    """Print `report` and stop in the `frames` of `error`, unless its cause has been debugged."""
    if isinstance(error, PeerError) and read_resume_time():
        return
    traceback = link_entries([frame._rawentry for frame in frames])
    debugger = create_debugger(config)
    with borrow_terminal() as loan:
        writer = TerminalWriter()
        writer.line()
        report.toterminal(writer)
        writer.sep(">", "entering PDB")
        debugger.reset()
        debugger.interaction(None, traceback)
        loan.release = Release.QUIT if debugger.quitting else Release.RUNNING
