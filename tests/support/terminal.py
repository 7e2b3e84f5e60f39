"""An interactive shell on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import select
import subprocess

from processes import TIMEOUT

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z@]|[=>])")


class Shell:
    def __init__(self, terminal):
        self.terminal = terminal
        self.output = ""

    def send_text(self, text):
        os.write(self.terminal, text.encode())

    def wait_for_output(self, text):
        """Consume the output up to `text`, and return what preceded it."""
        while text not in self.output:
            assert select.select([self.terminal], [], [], TIMEOUT)[0], self.output
            self.output += os.read(self.terminal, 4096).decode(errors="replace")
            self.output = _ESCAPE_SEQUENCE.sub("", self.output)
        before, _, self.output = self.output.partition(text)
        return before


@contextlib.contextmanager
def open_shell(directory):
    controller, terminal = pty.openpty()
    with subprocess.Popen(
        ["bash", "--norc", "--noediting", "-ib"],
        cwd=directory,
        env={**os.environ, "LC_ALL": "C", "HISTFILE": "", "TERM": "xterm"},
        preexec_fn=lambda: os.login_tty(terminal),
    ):
        os.close(terminal)
        try:
            yield Shell(controller)
        finally:
            os.close(controller)  # SIGHUP ends the shell and its jobs
