"""Selection of the innermost launcher, and rejection of unsupported ones."""

import os
import pty
import sys

import pytest
from processes import (
    SHMEMRUN,
    find_mpi_launcher,
    make_mpiexec_prefix,
    make_mpirun_prefix,
    run_command,
)

# The launchers run this in place of a whole job, which would import NumPy in every rank.
PRINT_IDENTITY = [
    sys.executable,
    "-c",
    "import os; from shmem.bootstrap.environment import resolve_rank_info; "
    "identity = resolve_rank_info(); "
    "os.write(1, f'{identity.pe} {identity.n_pes} {identity.address}\\n'.encode())",
]
TORCHRUN = {"RANK": 2, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "TORCHELASTIC_RUN_ID": "none"}
SLURM_STEP = {
    "SLURM_JOB_ID": 7,
    "SLURM_STEP_ID": 1,
    "SLURM_PROCID": 0,
    "SLURM_STEP_NUM_TASKS": 4,
    "SLURM_STEP_NUM_NODES": 1,
}


def make_shmemrun_prefix():
    return [*SHMEMRUN, "-n", 2]


def make_mock_launcher(variables):
    """Return a command prefix that runs its arguments in a child process with `variables`."""
    assignments = (f"{name}={value}" for name, value in variables.items())
    return ["sh", "-c", '"$@"; exit $?', "sh", "env", *assignments]


def make_mock_slurm_task(**variables):
    set_task_pid = ["sh", "-c", 'exec env SLURM_TASK_PID=$$ "$@"', "sh"]
    return [*make_mock_launcher(SLURM_STEP | variables), *set_task_pid]


def get_identities(*prefix, **options):
    result = run_command([*prefix, *PRINT_IDENTITY], **options)
    assert result.returncode == 0, result.stderr
    rows = map(str.split, result.stdout.splitlines())
    return sorted((int(pe), int(n_pes), address) for pe, n_pes, address in rows)


@pytest.mark.parametrize(
    "outer, inner",
    [
        (make_shmemrun_prefix, make_mpiexec_prefix),
        (make_mpiexec_prefix, make_shmemrun_prefix),
        (make_mpiexec_prefix, make_mpiexec_prefix),
        (make_mpiexec_prefix, make_mpirun_prefix),
    ],
)
def test_identity_nested_launchers_form_one_job_per_outer_rank(outer, inner):
    identities = get_identities(*outer(), *inner())
    addresses = {address for _, _, address in identities}
    assert len(addresses) == 2
    assert identities == sorted((pe, 2, address) for pe in range(2) for address in addresses)


@pytest.mark.parametrize(
    "prefix, expected",
    [
        ([*SHMEMRUN, "-n", 1, *make_mock_launcher(TORCHRUN)], (2, 3)),
        ([*make_mock_launcher(TORCHRUN), *SHMEMRUN, "-n", 1], (0, 1)),
        ([*make_mock_slurm_task(), *make_mock_launcher(TORCHRUN)], (2, 3)),
        ([*make_mock_launcher(TORCHRUN), *make_mock_slurm_task()], (0, 4)),
        (make_mock_slurm_task(**TORCHRUN), (0, 4)),  # srun forwarded torchrun's variables
        (make_mock_slurm_task(PMIX_RANK=0, PMIX_NAMESPACE="slurm"), (0, 4)),
        ([*make_mock_slurm_task(), *make_mock_launcher({"RANK": 0, "WORLD_SIZE": 4})], (0, 4)),
        (make_mock_slurm_task(SLURM_PTY_PORT=5), (0, 4)),
        (make_mock_slurm_task(SLURM_PTY_PORT=5, SLURM_PROCID=3), (3, 4)),
        (make_mock_launcher({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "WORLD_SIZE": 4}), (0, 1)),
        (make_mock_launcher({"RANK": 0, "WORLD_SIZE": 1}), (0, 1)),
        (make_mock_launcher({"RANK": 1, "WORLD_SIZE": 2, "SHMEM_PE": 0, "SHMEM_N_PES": 1}), (0, 1)),
    ],
)
def test_identity_mock_launchers_innermost_decides(prefix, expected):
    with open(os.devnull) as stdin:
        assert [identity[:2] for identity in get_identities(*prefix, stdin=stdin)] == [expected]


@pytest.mark.parametrize("is_shell, n_pes", [(True, 1), (False, 4)])
def test_identity_srun_pty_is_one_pe_only_in_a_shell(is_shell, n_pes):
    source = "import subprocess, sys; subprocess.run(sys.argv[1:], process_group=0, check=True)"
    shell = [sys.executable, "-c", source] if is_shell else []
    controller, terminal = pty.openpty()
    with open(controller, "rb"), open(terminal, "rb") as stdin:
        (identity,) = get_identities(*make_mock_slurm_task(SLURM_PTY_PORT=5), *shell, stdin=stdin)
    assert identity[:2] == (0, n_pes)


@pytest.mark.parametrize(
    "make_prefix, variable",
    [
        (lambda: [*make_mpiexec_prefix(), "-pmi-port"], "PMI_ID"),
        (lambda: [find_mpi_launcher("mpich", "mpiexec.gforker"), "-n", 2], "PMI_SIZE=2"),
        (
            lambda: [find_mpi_launcher("openmpi", "prterun"), "--allow-run-as-root", "-n", 1],
            "PMIX_RANK",
        ),
        (lambda: make_mock_launcher({"RANK": 0, "WORLD_SIZE": 2}), "WORLD_SIZE=2"),
        (
            lambda: [*SHMEMRUN, "-n", 1, *make_mock_launcher({"RANK": 0, "WORLD_SIZE": 2})],
            "WORLD_SIZE=2",
        ),
    ],
)
def test_identity_unsupported_launcher_raises_bootstrap_error(make_prefix, variable):
    result = run_command([*make_prefix(), *PRINT_IDENTITY])
    assert result.returncode != 0
    assert "BootstrapError" in result.stderr and variable in result.stderr


def test_identity_explicit_arguments_override_unsupported_launcher(monkeypatch):
    from shmem.bootstrap.environment import resolve_rank_info

    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2"})
    identity = resolve_rank_info(1, 2, "127.0.0.1:8998")
    assert (identity.pe, identity.n_pes, identity.address.port) == (1, 2, 8998)
