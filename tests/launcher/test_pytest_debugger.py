"""`--pdb`, `--trace` and `breakpoint()` in marked tests, through a real terminal."""

import sys
import time

from processes import write_program
from terminal import open_shell

SUITE = """
    import pytest, shmem

    pytestmark = pytest.mark.pes(2)

    @pytest.mark.xfail
    def test_expected_failure():
        raise KeyError

    def test_start():
        shmem.barrier_all()

    @pytest.mark.pes(2, timeout=2.5)
    def test_breakpoint():
        secret = 1000 + shmem.my_pe()
        if shmem.my_pe():
            breakpoint()
        shmem.barrier_all()
        assert secret != 1001

    def test_failure():
        values = shmem.full(2, 2000 + shmem.my_pe())
        if shmem.my_pe():
            pytest.fail("fails on PE 1")
        shmem.barrier_all()
"""


def test_debugger_stops_in_frames_of_pe(tmp_path):
    write_program(tmp_path, SUITE, "test_inner.py")
    with open_shell(tmp_path) as shell:

        def run_command(pe, command, expected_output):
            shell.wait_for_output(f"[PE {pe}] (Pdb) ")
            shell.send_text(command + "\r")
            shell.wait_for_output(expected_output)

        shell.send_text(f"{sys.executable} -m pytest --pdb; echo status=$?\n")
        run_command(1, "p secret", "1001")
        time.sleep(2.5)  # the timeout must not expire at a prompt
        run_command(1, "secret = 7", "secret = 7")
        shell.send_text("continue\r")
        shell.wait_for_output("fails on PE 1")
        run_command(1, "p int(values.sum())", "4002")
        run_command(1, "continue", "continue")
        output = shell.wait_for_output("status=1")
        assert "1 failed, 2 passed, 1 xfailed" in output and "entering PDB" not in output

        shell.send_text(f"{sys.executable} -m pytest --trace -k test_failure; echo status=$?\n")
        shell.wait_for_output("-> values = shmem.full")
        shell.wait_for_output("] (Pdb) ")
        shell.send_text("quit\r")
        assert "Quitting debugger" in shell.wait_for_output("status=2")
