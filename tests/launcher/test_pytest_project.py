"""A project outside the checkout: its coverage, warnings, logs and fixtures."""

import shutil
import subprocess
import sys

import pytest
from processes import PROGRAMS, TIMEOUT


def run_module(directory, *arguments):
    command = [sys.executable, "-m", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=directory, timeout=2 * TIMEOUT, **options).stdout


@pytest.mark.parametrize("runner", ["pytest-cov", "coverage"])
def test_project_reports_coverage_warnings_and_logs_of_pes(tmp_path, runner):
    shutil.copytree(PROGRAMS / "sample_project", tmp_path, dirs_exist_ok=True)
    arguments = ["pytest", "tests/nested/sample_suite.py"]
    if runner == "coverage":
        arguments = ["coverage", "run", "--source=library", "-m", *arguments]
    else:
        (tmp_path / ".coveragerc").write_text("[run]\nbranch = true\npatch = subprocess\n")
        arguments += ["--cov=library"]
    output = run_module(tmp_path, *arguments)

    assert "1 failed, 3 passed, 1 xfailed, 3 warnings" in output, output
    assert run_module(tmp_path, "coverage", "report", "--format=total") == "100\n"
    for text in ("deprecated before a failure", "warning of PE 0", "warning of PE 1"):
        assert output.count(text) == 1
    assert "record of PE 1" in output.partition("Captured log of PE 1 call")[2]
    assert [(tmp_path / f"resource{pe}").read_text() for pe in range(2)] == ["released"] * 2
