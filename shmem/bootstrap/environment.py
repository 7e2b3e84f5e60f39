"""The rank and the job of this process, from `init`'s arguments or the launcher's variables."""

import math
import operator
import os
from dataclasses import dataclass
from typing import NamedTuple

from shmem.bootstrap import launchers
from shmem.bootstrap.address import Address, parse_address
from shmem.bootstrap.launchers import ExternalLauncher, read_integer_variable, read_variable
from shmem.system import processes
from shmem.system.errors import BootstrapError
from shmem.system.settings import MAX_PES

_PE = "SHMEM_PE"
_N_PES = "SHMEM_N_PES"
_ADDRESS = "SHMEM_ADDRESS"
_JOB_ID = "SHMEM_JOB_ID"
_LAUNCHER_HOLDS_ADDRESS = "SHMEM_LAUNCHER_HOLDS_ADDRESS"
_LAUNCHER = "SHMEM_LAUNCHER"  # "pid n_pes address" of shmemrun, run() or the pytest plugin
# A PE sets this for its subprocesses, which inherit all the variables that make it a PE.
_CLAIM = "SHMEM_CLAIMED_BY"


@dataclass(frozen=True)
class RankInfo:
    """A PE's rank and job. `address` is None for a single PE, or if MPI bootstraps the job."""

    pe: int
    n_pes: int
    address: Address | None
    job_id: str = ""
    launcher_holds_address: bool = False
    spans_hosts: bool = False


def format_multi_host_hint(n_pes: int | None) -> str:
    return (
        "To span hosts, install shmem's mpi extra and start the job with "
        f"`shmemrun --hosts A,B -n {n_pes} PROGRAM`, mpiexec or srun"
    )


class _Origin(NamedTuple):
    """The source of this process's rank."""

    launcher: ExternalLauncher | None = None  # the innermost external launcher, if it is supported
    unsupported: ExternalLauncher | None = None  # a launcher nested inside all supported ones
    uses_own_variables: bool = True  # False if the SHMEM_* variables describe an outer job

    def read_own_variable(self, name: str) -> str:
        return read_variable(name) if self.uses_own_variables else ""

    def read_integer(self, own_name: str, launcher_field: str) -> int | None:
        fallback = getattr(self.launcher, launcher_field, "")
        return read_integer_variable(own_name if self.read_own_variable(own_name) else fallback)

    def spans_hosts(self) -> bool:
        return bool(self.launcher and self.launcher.starts_mpi and self.launcher.spans_hosts())


def _get_shmemrun_pid() -> int | None:
    """Return the pid of the launcher that set the SHMEM_* variables, or None if a user did."""
    pid, _, job = read_variable(_LAUNCHER).partition(" ")
    return int(pid) if job == f"{read_variable(_N_PES)} {read_variable(_ADDRESS)}" else None


def _compute_own_depth(ancestors: list[int]) -> float:
    """Return the index in `ancestors` of the process that set SHMEM_PE; infinity if none did."""
    if not read_variable(_PE):
        return math.inf
    if (pid := _get_shmemrun_pid()) is None:
        return launchers.find_variable_origin(ancestors, (_PE, _N_PES, _ADDRESS))
    # /proc does not show a forked PE's variables. The PEs' parent is a child of the launcher.
    return ancestors.index(pid) - 1 if pid in ancestors else math.inf


def _find_origin() -> _Origin:
    present = [each for each in launchers.LAUNCHERS if each.is_present()]
    ancestors = processes.list_ancestors() if present else []
    own_depth = _compute_own_depth(ancestors)
    supported = [each for each in present if each.is_supported]
    launcher = launchers.select_innermost(supported, ancestors)
    is_nested = launcher is not None and launcher.compute_depth(ancestors) < own_depth
    uses_own_variables = not (is_nested and read_variable(_PE))
    if uses_own_variables and _get_shmemrun_pid() is not None:
        launcher = None
    is_shell = launcher is launchers.SRUN and launchers.is_slurm_shell()
    origin = _Origin(None if is_shell else launcher, None, uses_own_variables)

    # Job scripts often copy the launcher's rank and size to RANK and WORLD_SIZE.
    descriptions = {(read_variable(_PE), read_variable(_N_PES)), ("0", "1")}
    if launcher:
        descriptions.add((read_variable(launcher.rank), read_variable(launcher.size)))
    candidates = [
        each
        for each in present
        if each.is_supported
        or (read_variable(each.rank), read_variable(each.size)) not in descriptions
    ]
    innermost = launchers.select_innermost(candidates, ancestors)
    if innermost and not innermost.is_supported and innermost.compute_depth(ancestors) < own_depth:
        return origin._replace(unsupported=innermost)
    return origin


def _format_variables(*names: str) -> str:
    return ", ".join(f"{name}={read_variable(name)}" for name in names if name)


def _make_private_address(launcher: ExternalLauncher) -> Address:
    """Return the abstract Unix socket of `launcher`'s job."""
    if launcher.spans_hosts():
        raise BootstrapError(
            f"{launcher.name} spread this job over several hosts "
            f"({_format_variables(launcher.size, launcher.extent)}). "
            + format_multi_host_hint(read_integer_variable(launcher.size))
        )
    return Address(f"shmem-{launcher.compute_job_key()}", None)


def is_multi_host_launch() -> bool:
    """Return whether mpiexec or srun started this process as part of a multi-host job."""
    return _find_origin().spans_hosts()


def make_pe_environment(pe: int, n_pes: int, address: Address | str, job_id: str) -> dict[str, str]:
    """Return the variables of PE `pe` of a job whose address the launcher holds."""
    return {
        _PE: str(pe),
        _N_PES: str(n_pes),
        _ADDRESS: str(address),
        _JOB_ID: job_id,
        _LAUNCHER_HOLDS_ADDRESS: "1",
        _LAUNCHER: f"{os.getpid()} {n_pes} {address}",
        _CLAIM: "",
    }


def resolve_rank_info(
    my_pe: int | None = None, n_pes: int | None = None, address: Address | str | None = None
) -> RankInfo:
    """Read the arguments that are None from the environment. The default is a job of one PE."""
    if address is not None and not isinstance(address, Address):
        address = parse_address(address)
    pe, count = _to_optional_int("my_pe", my_pe), _to_optional_int("n_pes", n_pes)
    if count == 1 and not pe:
        return RankInfo(0, 1, address)

    origin = _find_origin()
    if pe is None and (unsupported := origin.unsupported):
        raise BootstrapError(
            f"this process has the variables of {unsupported.name} "
            f"({_format_variables(unsupported.rank, unsupported.size)}), from which shmem cannot "
            "form a job. Use shmemrun, mpirun, Hydra's mpiexec, torchrun or srun, or pass my_pe, "
            "n_pes and address to init(). For a job of one PE, call init(0, 1)"
        )
    pe = origin.read_integer(_PE, "rank") if pe is None else pe
    count = origin.read_integer(_N_PES, "size") if count is None else count
    if pe is None and (count == 1 or (count is None and address is None)):
        return RankInfo(0, 1, address)
    if pe is None or count is None:
        argument, variable = ("my_pe", _PE) if pe is None else ("n_pes", _N_PES)
        raise ValueError(f"{argument} is missing: pass it to init() or set {variable}")
    if not 1 <= count <= MAX_PES:
        raise ValueError(f"a job has from 1 to {MAX_PES} PEs, got {count}")
    if not 0 <= pe < count:
        raise ValueError(f"PE {pe} is out of range: a job of {count} has PEs 0 to {count - 1}")
    if count == 1:
        return RankInfo(0, 1, address)

    launcher = origin.launcher
    if launcher and origin.spans_hosts() and count == read_integer_variable(launcher.size):
        _claim_rank(f"PE {pe} of MPI job {launcher.compute_job_key()}")
        return RankInfo(pe, count, None, spans_hosts=True)
    inherited = _read_inherited_address() if origin.read_own_variable(_ADDRESS) else None
    address = address or inherited or (_make_private_address(launcher) if launcher else None)
    if address is None:
        raise ValueError(f"a job of {count} PEs needs an address: pass one or set {_ADDRESS}")
    # A user who overrides the variables inside a PE still inherits `_LAUNCHER_HOLDS_ADDRESS`.
    owner = read_variable(_LAUNCHER)
    is_overridden = bool(owner) and not owner.endswith(f" {read_variable(_ADDRESS)}")
    is_inherited = address == inherited and not is_overridden
    is_held = is_inherited and read_variable(_LAUNCHER_HOLDS_ADDRESS) == "1"
    if my_pe is None or is_held:
        _claim_rank(f"PE {pe} at {address}")
    return RankInfo(pe, count, address, origin.read_own_variable(_JOB_ID), is_held)


def _claim_rank(description: str) -> None:
    owner, _, claimed = read_variable(_CLAIM).partition(" ")
    if claimed == description and owner != str(os.getpid()):
        raise BootstrapError(
            f"this process inherited its environment from process {owner}, which is {description}. "
            "A PE's subprocess is not a PE; for a job of its own, pass my_pe, n_pes and address"
        )
    os.environ[_CLAIM] = f"{os.getpid()} {description}"


def _read_inherited_address() -> Address:
    try:
        return parse_address(read_variable(_ADDRESS))
    except ValueError as error:
        raise ValueError(f"{_ADDRESS}: {error}") from None


def _to_optional_int(argument: str, value: int | None) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, got {value!r}") from None
