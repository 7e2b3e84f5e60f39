"""`shmemrun --mpi4py`, for each way of starting a program."""

import os
import sys

import pytest
from hosts import run_on_hosts
from processes import assert_success, run_shmemrun

from shmem.launcher.forkserver.eligibility import imports_mpi4py
from shmem.launcher.supervisor import Command

PROGRAM = """\
from mpi4py import MPI
import numpy, os
comm = MPI.COMM_WORLD
forked = b"forkserver" in open("/proc/self/environ", "rb").read()
ranks = comm.team.my_pe(), comm.rank, int(os.environ["PMI_RANK"])
fields = *ranks, comm.size, os.environ["PMI_SIZE"], forked
print(" ".join(map(str, fields)) + "\\n", end="")  # in one write, since mpiexec mixes lines
"""


def get_expected_lines(is_forked):
    return [f"{pe} {pe} {pe} 2 2 {is_forked}" for pe in range(2)]


@pytest.mark.parametrize(
    "arguments, is_forked, has_notice",
    [
        (["program.py"], True, True),
        (["--mpi4py", sys.executable, "-m", "mpi4py", "program.py"], True, False),
        (["--mpi4py", "sh", "-c", f"{sys.executable} -m program"], False, False),
    ],
    ids=["detected", "runner", "shell"],
)
def test_mpi4py_program_forms_one_job(tmp_path, arguments, is_forked, has_notice):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = assert_success(run_shmemrun("-n", 2, *arguments, cwd=tmp_path))
    assert sorted(result.stdout.splitlines()) == get_expected_lines(is_forked)
    notice = "program.py imports mpi4py, so it runs with --mpi4py"
    assert (notice in result.stderr, result.stderr.count("\n")) == (has_notice, has_notice)


def test_mpi4py_program_across_hosts_forms_one_job(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    result = assert_success(run_on_hosts("host0,host1", "--mpi4py", program))
    assert sorted(result.stdout.splitlines()) == get_expected_lines(False)


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["-u", "-X", "dev", "conditional.py"], "conditional.py"),
        (["-m", "conditional"], "conditional"),
        (["-m", "mpi4py.futures", "plain.py"], "mpi4py.futures"),
        (["-c", "import mpi4py.MPI"], "the program"),
        (["plain.py", "conditional.py"], ""),
        (["absent.py"], ""),
        ([], ""),
    ],
)
def test_imports_mpi4py_names_main_module(tmp_path, arguments, expected):
    (tmp_path / "conditional.py").write_text("def main():\n    from mpi4py import MPI")
    (tmp_path / "plain.py").write_text("print('import mpi4py')")
    command = Command([sys.executable, *arguments], sys.executable, dict(os.environ), str(tmp_path))
    assert imports_mpi4py(command) == expected
