"""Leaves uncaught exceptions to shmemrun, even those before `import shmem`, such as a SyntaxError.

Python imports this file at startup. It then removes itself from the import path and from the
environment, and imports nothing else until the program fails.
"""

import os
import sys


def _report_uncaught(kind: type[BaseException], error: BaseException, _: object) -> None:
    try:
        from shmem.system.failure_report import print_failure
    except Exception:  # the program has shadowed a module, or has used up a resource
        sys.__excepthook__(kind, error, error.__traceback__)
    else:
        print_failure(error)


if __name__ == "sitecustomize":
    _directory = os.path.dirname(__file__)
    sys.path.remove(_directory)
    del sys.path_importer_cache[_directory]
    if os.environ.get("PYTHONPATH", "").startswith(_directory):  # not in a PE's subinterpreter
        if _remainder := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
            os.environ["PYTHONPATH"] = _remainder
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _report_uncaught
    # Import the `sitecustomize` that this module shadows. If none exists, `site` ignores the error.
    del sys.modules[__name__]
    __import__(__name__)
