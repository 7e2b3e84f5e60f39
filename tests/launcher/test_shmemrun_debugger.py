"""`breakpoint()` on a PE, through a real terminal and through a pipe."""

import re
import shlex
import time

from processes import SHMEM_IMPORTS, SHMEMRUN, run_shmemrun, write_program
from terminal import open_shell

PROMPT = "] (Pdb) "


def test_breakpoint_on_terminal_serves_pes_in_turn_without_timeouts(tmp_path):
    source = """
        pe = shmem.my_pe()
        secret = 1000 + pe
        if pe:
            breakpoint()
        shmem.barrier_all()
        print(f"finished {pe} {secret}")
    """
    program = write_program(tmp_path, source, prelude=SHMEM_IMPORTS)
    limits = "SHMEM_TIMEOUT=4 SHMEM_SLOW_WAIT_NOTICE=4"
    with open_shell(tmp_path) as shell:

        def wait_for_prompt():
            return int(shell.wait_for_output(PROMPT)[-1])

        command = shlex.join([*SHMEMRUN, "-n", "3", str(program)])
        shell.send_text(f"{limits} {command} 2>errors; echo status=$?\n")
        first = wait_for_prompt()
        shell.send_text("p secret\r")
        shell.wait_for_output(str(1000 + first))
        wait_for_prompt()
        shell.send_text("\x03")  # Ctrl-C cancels only the command line
        shell.wait_for_output("KeyboardInterrupt")
        time.sleep(4.5)
        shell.send_text("next\r")  # a step keeps the terminal
        shell.wait_for_output("-> shmem.barrier_all()")
        assert wait_for_prompt() == first
        shell.send_text("next\r")  # this step waits for the other PE, which must get its turn
        shell.wait_for_output(f"[PE {3 - first}{PROMPT}")
        shell.send_text("secret = 7\r")
        shell.send_text("continue\r")
        before = shell.wait_for_output(f"[PE {first}{PROMPT}")
        shell.send_text("continue\r")
        output = before + shell.wait_for_output("status=0")
    expected = {("0", "1000"), (str(first), str(1000 + first)), (str(3 - first), "7")}
    assert set(re.findall(r"finished (\d) (\d+)", output)) == expected
    assert (tmp_path / "errors").read_text() == ""


def test_breakpoint_with_piped_commands_suspends_timeouts_and_quit_ends_job(tmp_path):
    source = """
        if os.environ["RANK"] != "0":
            breakpoint()
        shmem.init(timeout=2)
    """
    program = write_program(tmp_path, source, prelude=SHMEM_IMPORTS)
    commands = "time.sleep(3.2)\ncontinue\np 6 * 7\ncontinue\n"
    result = run_shmemrun("-n", 3, program, input=commands)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(set(re.findall(r"\[PE (\d)", result.stdout))) == ["1", "2"]
    assert f"{PROMPT}42" in result.stdout

    program = write_program(tmp_path, "breakpoint()")
    result = run_shmemrun("-n", 2, "--timeout", 2, program, input="time.sleep(2)\nquit\ny\n")
    assert result.returncode == 1 and len(set(re.findall(r"\[PE (\d)", result.stdout))) == 1
