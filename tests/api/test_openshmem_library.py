import re
import sys

import pytest
from processes import ROOT, make_launch_command, run_command

import shmem
from shmem.abi.executor import ArrayObject
from shmem.abi.rma import DESCRIPTOR_WORDS, RESULT_WORDS, CallSite

PROGRAM = """
import sys, time, shmem
flag = shmem.new_signal()
shmem.quiet()
shmem.barrier_all()
if shmem.my_pe() == 1:
    shmem.global_exit(int(sys.argv[1]))
elif shmem.my_pe() == 0:
    shmem.wait_until(flag, "==", 1)
time.sleep(600)
"""


@pytest.mark.parametrize("status", [0, 7])
def test_global_exit_ends_waiting_and_running_pes(status):
    result = run_command(make_launch_command(3, sys.executable, "-c", PROGRAM, status))
    assert result.returncode == status
    assert "Traceback" not in result.stderr


def test_constants_in_cached_machine_code_are_stable():
    assert list(shmem.CMP) == [2, 5, 4, 3, 1, 6]
    assert list(shmem.SIGNAL) == [0, 1]
    assert (DESCRIPTOR_WORDS, RESULT_WORDS, CallSite.entry.offset) == (9, 2, 0)
    assert ArrayObject.flags.offset == 48


def test_api_reference_lists_every_public_name():
    message = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert [name for name in shmem.__all__ if name not in message] == []
