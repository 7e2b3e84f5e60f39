"""The fork server's preloaded modules are complete, and a stale name among them is an error."""

import sys

import pytest
from processes import assert_success, run_command, run_shmemrun, write_program


@pytest.mark.parametrize("module", ["numpy", "shmem"])
def test_fork_server_first_allreduce_imports_nothing(tmp_path, module):
    source = f"""
        import numpy, shmem

        assert b"forkserver" in open("/proc/self/environ", "rb").read()
        preloaded = set(sys.modules)
        target, source = {module}.zeros(1), {module}.ones(1)
        shmem.allreduce(target, source)
        print(target[0], sorted(sys.modules.keys() - preloaded))
    """
    program = write_program(tmp_path, source)
    assert_success(run_shmemrun("-n", 2, program))  # fills the compile cache
    assert assert_success(run_shmemrun("-n", 2, program)).stdout == "2.0 []\n" * 2


def test_fork_server_missing_shmem_module_fails_job(tmp_path):
    launcher = (
        "import sys; from shmem.launcher import cli, forkserver;"
        "forkserver._COMMAND_MODULES['program.py'] = 'shmem.bench.moved'; sys.exit(cli.main())"
    )
    program = write_program(tmp_path, "import numpy, shmem")
    result = run_command([sys.executable, "-c", launcher, "-n", 2, program])
    assert result.returncode == 1
    assert "No module named 'shmem.bench.moved'" in result.stderr
