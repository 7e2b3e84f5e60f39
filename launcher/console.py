"""Where shmemrun sends the PEs' output: its own stdout and stderr, and log files."""

import os
import queue
import select
import threading
from functools import partial
from itertools import product

from shmem.launcher.output import STDERR, STDOUT, STREAMS, LineMerger, Pipes
from shmem.system.linux import wait_readable

_POLL_SECONDS = 0.05
_TAIL_BYTES = 4096
_TAIL_LINES = 20
_FLUSH_TIMEOUT_SECONDS = 1.0
_STACK_DUMP_START = b"Fatal Python error: "


class Console:
    """Forwards output on a thread, so that a slow reader delays no timeout or signal."""

    def __init__(self, pipes: Pipes, n_pes: int, tag: bool, log_dir: str | None) -> None:
        self.error: OSError | None = None  # the first write that failed
        self._pipes = pipes
        self._tails = [b""] * n_pes
        self._log_dir = log_dir
        if log_dir is not None:
            os.makedirs(log_dir, exist_ok=True)
            for pe, stream in product(range(n_pes), STREAMS):
                open(f"{log_dir}/pe{pe}.{stream}", "wb").close()
        stdout = LineMerger(partial(self._write, 1), tag)
        stderr = stdout if os.path.sameopenfile(1, 2) else LineMerger(partial(self._write, 2), tag)
        self._mergers = {STDOUT: stdout, STDERR: stderr}
        self.stack_dumps: dict[int, str] = {}
        self._holds_stack_dumps = False
        self._posted: queue.SimpleQueue[tuple[str, threading.Event]] = queue.SimpleQueue()
        self._finish_fd = os.eventfd(0)
        self._thread = threading.Thread(target=self._forward_output, daemon=True)
        self._thread.start()

    def hold_stack_dumps(self) -> None:
        """From now on, collect the output of `faulthandler` in `stack_dumps`, unprinted."""
        self._holds_stack_dumps = True

    def post_text(self, text: str) -> threading.Event:
        """Print `text` after the PEs' output so far, and then set the returned event."""
        self._posted.put((text, is_printed := threading.Event()))
        return is_printed

    def flush(self) -> None:
        self.post_text("").wait(_FLUSH_TIMEOUT_SECONDS)

    def log_stderr(self, pe: int, text: str) -> None:
        self._append_to_log(pe, STDERR, text.encode(errors="backslashreplace"))

    def finish(self) -> None:
        """Write the remaining output. The PEs must have exited."""
        os.eventfd_write(self._finish_fd, 1)
        self._thread.join()

    def print_message(self, text: str) -> None:
        """Print a message of the launcher's own, before the PEs start or after `finish`."""
        self.print_text(f"shmemrun: {text.rstrip()}\n")

    def print_text(self, text: str) -> None:
        self._mergers[STDERR].end_line()
        self._write(2, text.encode(errors="backslashreplace"))

    def get_stderr_tail(self, pe: int) -> str:
        return "\n".join(self._tails[pe].decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def _forward_output(self) -> None:
        is_final_pass = False
        while not is_final_pass:
            ready = wait_readable([self._pipes, self._finish_fd], _POLL_SECONDS)
            is_final_pass = self._finish_fd in ready
            posted = [self._posted.get() for _ in range(self._posted.qsize())]
            for pe, stream, data in self._pipes.read():
                self._append_to_log(pe, stream, data)
                if stream == STDERR:
                    data = self._remove_stack_dump(pe, data)
                    self._tails[pe] = (self._tails[pe] + data)[-_TAIL_BYTES:]
                if data:
                    self._mergers[stream].add(pe, stream, data)
            for merger in self._mergers.values():
                merger.flush(everything=is_final_pass or bool(posted))
            for text, is_printed in posted:
                self.print_text(text)
                is_printed.set()

    def _remove_stack_dump(self, pe: int, data: bytes) -> bytes:
        start = 0 if pe in self.stack_dumps else data.find(_STACK_DUMP_START)
        if start < 0 or not self._holds_stack_dumps:
            return data
        self.stack_dumps[pe] = self.stack_dumps.get(pe, "") + data[start:].decode(errors="replace")
        return data[:start]

    def _append_to_log(self, pe: int, stream: str, data: bytes) -> None:
        if self._log_dir is None:
            return
        try:
            with open(f"{self._log_dir}/pe{pe}.{stream}", "ab") as file:
                file.write(data)
        except OSError as error:
            self.error = self.error or error

    def _write(self, fd: int, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            try:
                remaining = remaining[os.write(fd, remaining) :]
            except BlockingIOError:  # another user of the same pipe made it non-blocking
                select.select([], [fd], [])
            except OSError as error:
                self.error = self.error or error
                return
