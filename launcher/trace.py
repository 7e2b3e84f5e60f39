"""`shmemrun --trace`: the PEs' timelines as one file in Chrome's JSON format, for Perfetto."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmem.abi.trace import MAX_EVENTS, WAITING, Timeline, TraceFile


class Trace:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.open("a").close()  # fail before the job if the path is not writable
        self._trace_file = TraceFile()
        self.environment = {"SHMEM_TRACE_BUFFER": self._trace_file.path}

    def write(self, n_pes: int) -> list[str]:
        """Write the trace file, and return a warning for each PE that dropped events."""
        names = self._trace_file.read_frame_names()
        warnings = []
        with self._path.open("w") as file:
            separator = ""
            file.write('{"displayTimeUnit": "ns", "traceEvents": [')
            for timeline in map(self._trace_file.timeline, range(n_pes)):
                for event in _generate_events(timeline, names):
                    file.write(f"{separator}\n{json.dumps(event)}")
                    separator = ","
                if timeline.dropped:
                    warnings.append(
                        f"the trace has PE {timeline.pe}'s first {MAX_EVENTS} events, and lacks "
                        f"{timeline.dropped} more"
                    )
            file.write("\n]}\n")
        return warnings


def _generate_events(timeline: Timeline, names: dict[int, str]) -> Iterator[dict[str, Any]]:
    process_id = timeline.pe + 1  # Perfetto reserves 0 for the kernel's idle task
    arguments = {"name": f"PE {timeline.pe}"}
    yield {"ph": "M", "name": "process_name", "pid": process_id, "args": arguments}
    thread_ids: dict[int, int] = {}
    # Outer slices first, as viewers nest them.
    for event in sorted(timeline.events, key=lambda event: (event.start, -event.end)):
        yield {
            "ph": "X",
            "name": names[event.frame],
            "cat": "wait" if event.frame == WAITING else "work",
            "pid": process_id,
            "tid": thread_ids.setdefault(event.thread, 1000 * process_id + len(thread_ids)),
            "ts": event.start / 1000,
            "dur": (event.end - event.start) / 1000,
        }
