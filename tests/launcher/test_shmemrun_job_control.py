"""PE 0's standard input under an interactive shell."""

import shlex
import sys

import pytest
from processes import SHMEMRUN, get_process_state, wait_until, write_program
from terminal import open_shell

READER = """
    open("pid", "w").write(f"{os.getpid()}")
    print(f"terminal={sys.stdin.isatty()}")
    print(f"received={input()}")
"""


@pytest.fixture
def shell(tmp_path):
    with open_shell(tmp_path) as shell:
        yield shell


@pytest.mark.parametrize("starts_in_background", [True, False])
def test_background_job_reading_terminal_stops_until_fg(shell, tmp_path, starts_in_background):
    program = write_program(tmp_path, READER)
    command = shlex.join([*SHMEMRUN, "-n", "1", sys.executable, str(program)])
    if starts_in_background:
        shell.send_text(f"{command} &\n")
    else:
        shell.send_text(f"{command}\n")
        shell.wait_for_output("terminal=True")
        shell.send_text("\x1a")  # Ctrl-Z
        shell.wait_for_output("Stopped")
        shell.send_text("bg\n")
    shell.wait_for_output("Stopped")
    shell.send_text("echo sum=$((1 + 2))\n")
    shell.wait_for_output("sum=3")
    shell.send_text("fg\n")
    wait_until(lambda: get_process_state((tmp_path / "pid").read_text()) != "T")
    shell.send_text("text\n")
    shell.wait_for_output("received=text")
