"""Every Python sample of the manual runs. A page's samples run in order, as one program."""

import re
import runpy
import sys

import pytest
from processes import ROOT, check_command, run_pytest

PAGES = {path.stem: path for path in ROOT.glob("docs/**/*.md")}
IMPORTS = "import numpy as np\nimport pytest\nimport shmem\nfrom shmem import kernels\n"
# The variables that a page's samples leave to the reader, and a check of their results.
CONTEXTS = {
    "api": (
        "import numba\ninbox, arrived = shmem.zeros(4), shmem.new_signal()",
        "send_right(inbox, np.full(4, shmem.my_pe() + 1.0), arrived)\n"
        "assert (inbox == 2 - shmem.my_pe()).all()",
    ),
    "collectives": (
        "tokens, counts, inbox, results = np.ones(4), np.array([2, 2]), np.zeros(4), np.zeros(4)\n"
        "team, count, tiles, steps, compute = shmem.TEAM_WORLD, 250, 4, 3, lambda k: k\n"
        "total, partial = np.zeros((2, 1000), 'float32')",
        "assert (total == 4).all()",
    ),
    "demos": (
        "from shmem.kernels import golden\n"
        "a, b, c = np.ones((3, 4))\nall_a, all_b, result = np.zeros((3, 8))\n"
        "golden.write_file('golden/add/input_x.bin', np.ones(294912, 'float32'))\n"
        "shmem.barrier_all()",
        "assert (result == 3).all() and x.sum() == 294912",
    ),
    "errors": ("total, values = np.zeros((2, 1 + shmem.my_pe()))", "shmem.barrier_all()"),
    "kernels": (
        "a, b, activations = np.full((3, 4), -1.0)\nstream = shmem.Stream()\n"
        "matrix, sums = np.ones((3, 4)), np.zeros(3)",
        "assert (activations == -0.01).all() and (sums == 4).all()",
    ),
}
LAUNCHED_PAGES = {"launching", "testing"}


def read_samples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", PAGES[page].read_text())


def list_parameters():
    for page in sorted(PAGES.keys() - LAUNCHED_PAGES):
        if samples := read_samples(page):
            uses_mpi4py = any("from mpi4py" in sample for sample in samples)
            yield pytest.param(page, marks=pytest.mark.pes(2, mpi4py=uses_mpi4py))


@pytest.fixture
def program(page, tmp_path, monkeypatch):
    if page == "torch":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    prelude, check = CONTEXTS.get(page, ("", ""))
    path = tmp_path / f"{page}_samples.py"
    path.write_text("\n".join([IMPORTS, prelude, *read_samples(page), check]))
    return path


@pytest.mark.parametrize("page", list(list_parameters()))
def test_samples_run_on_pes(program):
    runpy.run_path(program, run_name="__main__")


def test_launching_samples_run(tmp_path):
    launcher_sample, init_sample = read_samples("launching")
    program = tmp_path / "program.py"
    program.write_text(f"{launcher_sample}\nmy_pe, n_pes = 0, 1\n{init_sample}")
    assert check_command([sys.executable, program]).stdout == "[0, 10, 20, 30]\n"


def test_testing_samples_pass(tmp_path):
    prelude = "from hypothesis import given, strategies as st\n"
    output = run_pytest(tmp_path, prelude + "\n".join(read_samples("testing"))).stdout
    assert "7 passed" in output, output
