"""Fail if modules of shmem import each other, directly or not.

Function-level, lazy and TYPE_CHECKING imports count. Run it where `shmem` is laid out as installed.
"""

import graphlib
import sys

import grimp

graph = grimp.build_graph("shmem", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"import cycle: {' <- '.join(error.args[1])}")
print(f"No import cycle among {len(imports)} modules.")
