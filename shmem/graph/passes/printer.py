"""The text form of operations, for `Graph.explain`."""

from collections.abc import Iterable, Sequence

import numpy as np

from shmem.graph.passes.analysis import AliasAnalysis
from shmem.job.job import Job
from shmem.memory.intervals import AddressRange
from shmem.scheduling.operation import Operation


class GraphPrinter:
    """Names temporaries t0, t1, ..., with a byte range for a part, and other arrays a0, a1, ..."""

    def __init__(self, job: Job, temporaries: Sequence[AddressRange]) -> None:
        self._aliases = AliasAnalysis(job, temporaries)
        self._temporaries = {span: f"t{number}" for number, span in enumerate(temporaries)}
        self._arrays: dict[AddressRange, str] = {}

    def format_section(self, title: str, operations: Sequence[Operation]) -> str:
        lines = [f"{title}:"]
        for number, operation in enumerate(operations, 1):
            reads, writes = map(self._format_names, (operation.reads, operation.writes))
            accesses = (reads and f"reads {reads}", writes and f"writes {writes}")
            lines.append("; ".join(filter(None, (f"{number:4} {operation.describe()}", *accesses))))
        return "\n".join(lines)

    def _format_names(self, arrays: Iterable[np.ndarray]) -> str:
        return ", ".join(self._get_name(AddressRange.of(array)) for array in arrays if array.size)

    def _get_name(self, span: AddressRange) -> str:
        number = self._aliases.find_temporary(span)
        if number is None:
            return self._arrays.setdefault(span, f"a{len(self._arrays)}")
        whole = self._aliases.temporaries[number]
        part = "" if span == whole else f"[{span.start - whole.start}:{span.stop - whole.start}]"
        return self._temporaries[whole] + part
