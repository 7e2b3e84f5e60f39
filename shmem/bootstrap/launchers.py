"""Detection of the launcher that started this process.

Environment variables are inherited, so those of several launchers may be set at once. The
innermost launcher is the one whose variables appear last in the chain of ancestor processes.
"""

import contextlib
import os
import sys
from typing import NamedTuple
lazy import hashlib

from shmem.system import linux, processes


def read_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def read_integer_variable(name: str) -> int | None:
    text = read_variable(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{name}: {text!r} is not a whole number") from None


class ExternalLauncher(NamedTuple):
    """The names of the variables through which an external launcher describes a job."""

    name: str
    rank: str
    size: str = ""
    extent: str = ""  # the number of ranks on this host, or of hosts
    extent_counts_hosts: bool = False
    markers: tuple[str, ...] = ()  # set by no other launcher; the first is required
    job_variables: tuple[str, ...] = ()  # together they distinguish concurrent jobs
    process_name: str = ""  # part of the command name of the ranks' parent process
    starts_mpi: bool = True

    @property
    def is_supported(self) -> bool:
        return bool(self.extent)

    def is_present(self) -> bool:
        required = filter(None, (self.rank, self.size, self.extent, *self.markers[:1]))
        return all(map(read_variable, required))

    def spans_hosts(self) -> bool:
        single_host_extent = 1 if self.extent_counts_hosts else read_integer_variable(self.size)
        return read_integer_variable(self.extent) != single_host_extent

    def compute_depth(self, ancestors: list[int]) -> int:
        """Return the index in `ancestors` of the process that set this launcher's variables."""
        names = self.markers or (self.rank, self.size)
        return find_variable_origin(ancestors, names, self.process_name)

    def compute_job_key(self) -> str:
        """Return a key that all ranks of the job on this host, and no other processes, derive."""
        job: list[object] = [read_variable(name) for name in self.job_variables]
        if not job:
            ancestors = processes.list_ancestors()
            job = [linux.get_pid_namespace(), [*ancestors, 0][self.compute_depth(ancestors)]]
        return hashlib.sha256(repr((self.name, os.geteuid(), job)).encode()).hexdigest()[:32]


# A batch script has SLURM_PROCID but no step variables.
SRUN = ExternalLauncher(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_NUM_NODES",
    extent_counts_hosts=True,
    markers=("SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    job_variables=("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
# At equal depth the earlier entry is the innermost. The supported launchers also set the variables
# of the later entries, and MPI launchers forward their own environment to remote ranks.
LAUNCHERS = (
    ExternalLauncher(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        markers=("OMPI_COMM_WORLD_RANK", "OMPI_FILE_LOCATION", "OMPI_MCA_ess_base_jobid"),
        job_variables=("PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_orte_hnp_uri"),
    ),
    ExternalLauncher("mpiexec -pmi-port", "PMI_ID", markers=("PMI_PORT", "PMI_ID")),
    # Hydra (MPICH, Intel MPI) puts no job identifier into the environment.
    ExternalLauncher(
        "mpiexec",
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALNRANKS",
        markers=("MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
        process_name="pmi_proxy",
    ),
    ExternalLauncher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        markers=("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"),
        job_variables=("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        starts_mpi=False,
    ),
    SRUN,
    # These omit the job's size or its distribution over hosts, so no job can be formed from them.
    ExternalLauncher("a PMI launcher, such as mpiexec.gforker", "PMI_RANK", "PMI_SIZE"),
    ExternalLauncher("a PMIx launcher, such as prterun", "PMIX_RANK", markers=("PMIX_NAMESPACE",)),
    ExternalLauncher("MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ExternalLauncher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ExternalLauncher("Cray PALS", "PALS_RANKID"),
    ExternalLauncher("Cray ALPS", "ALPS_APP_PE"),
    ExternalLauncher("a launcher for torch.distributed", "RANK", "WORLD_SIZE"),
)


def find_variable_origin(
    ancestors: list[int], names: tuple[str, ...], process_name: str = ""
) -> int:
    """Return the index of the first ancestor that did not inherit the values of `names`.

    An ancestor whose command name contains `process_name` also ends the search.
    """
    for index, pid in enumerate(ancestors):
        environment = processes.read_initial_environment(pid)
        if any(environment.get(name) != os.environ.get(name) for name in names) or (
            process_name and process_name in processes.read_command_name(pid)
        ):
            return index
    return len(ancestors)


def select_innermost(
    launchers: list[ExternalLauncher], ancestors: list[int]
) -> ExternalLauncher | None:
    def get_order(launcher: ExternalLauncher) -> tuple[int, bool]:
        depth = launcher.compute_depth(ancestors)
        # srun forwards the variables of an outer launcher, which then appear at its own depth.
        started_pid = [os.getpid(), *ancestors][depth]
        is_slurm_task = launcher is SRUN and read_variable("SLURM_TASK_PID") == str(started_pid)
        return depth, not is_slurm_task

    return min(launchers, key=get_order, default=None)


def is_slurm_shell() -> bool:
    """Return whether the step variables describe a shell and not a parallel program.

    A step or a batch script that is started from `srun --pty bash` inherits SLURM_PTY_PORT, so the
    variable alone does not decide. Only task 0 of the `--pty` step has a terminal.
    """
    if read_variable("SLURM_PROCID") != "0":
        return False
    has_pty_variable = bool(read_variable("SLURM_PTY_PORT"))
    with contextlib.suppress(OSError, ValueError):
        task_pid = int(read_variable("SLURM_TASK_PID"))
        step_daemon = processes.read_command_line(processes.read_status(task_pid).parent_pid)
        if step_daemon.startswith("slurmstepd") and ".batch]" in step_daemon:
            return True
        has_terminal = os.readlink(f"/proc/{task_pid}/fd/0").startswith("/dev/pts/")
        # An interactive shell runs each command in a new process group.
        is_interactive = os.getpgid(task_pid) != os.getpgrp() or hasattr(sys, "ps1")
        return has_pty_variable and has_terminal and is_interactive
    return has_pty_variable
