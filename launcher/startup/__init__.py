"""The start-up hook of a Python PE that no fork server starts. The hook is `sitecustomize`."""

import os
import re

from shmem.launcher.forkserver.eligibility import is_current_interpreter
from shmem.launcher.supervisor import Command


def add_startup_hook(command: Command) -> Command:
    """Return `command` with the hook, if it runs this Python and that reads PYTHONPATH."""
    ignores_hook = any(re.fullmatch(r"-[a-zA-Z]*[EIS][a-zA-Z]*", each) for each in command.argv)
    if ignores_hook or not is_current_interpreter(command.executable):
        return command
    path = filter(None, (os.path.dirname(__file__), command.environment.get("PYTHONPATH")))
    return command._replace(environment=command.environment | {"PYTHONPATH": os.pathsep.join(path)})
