"""What `import mpi4py` finds when this directory is first on PYTHONPATH. It replaces itself."""

import importlib
import runpy
import sys

from shmem.bootstrap import mpi4py_alias

sys.modules.pop("mpi4py", None)
mpi4py_alias.activate()
importlib.import_module("mpi4py")
if __name__ == "__main__":
    runpy.run_module("mpi4py", run_name="__main__")
