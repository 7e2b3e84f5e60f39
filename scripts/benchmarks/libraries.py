"""How each library is installed and started."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

from .measurement import MPI4PY, NO_CMA, SHMEM, TWO_HOSTS, ComparisonError

ROOT = Path(__file__).resolve().parents[2]
UNPACKED_PEERS = os.environ.get("MPI_PEERS")  # ready to run, so nothing is installed there
PEERS_DIRECTORY = Path(UNPACKED_PEERS or ROOT / ".peers")
TWO_HOSTS_SCRIPT = ROOT / "scripts" / "two_hosts.sh"
TRANSPORT_MPI = "mpich"  # across hosts, for shmem and for flat mpi4py
CPUS = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Library:
    """A library whose workloads are in `backends/{backend}_backend.py`.

    Workers, not launchers, set the CPU affinity, so that it is the same for all libraries.
    """

    name: str
    title: str
    backend: str
    launcher: Sequence[str]
    pe_variable: str
    packages: tuple[str, ...] = ()
    conda_packages: tuple[str, ...] = ()
    shares_venv: bool = False  # False for a library with its own environment
    is_bound: bool = True  # False for a library whose threads would starve on one CPU
    environment: dict[str, str] = field(default_factory=dict)
    # Variables added when PEs outnumber cores. With None, the library is then skipped.
    oversubscribed: dict[str, str] | None = field(default_factory=dict)
    # Variables that tell the library not to try process_vm_readv. shmem finds that out itself.
    without_cma: dict[str, str] = field(default_factory=dict)

    def select_mode(self, mode: str) -> Library:
        """Return this library as it is started in `mode`."""
        if mode == NO_CMA:
            return replace(self, environment=self.environment | self.without_cma)
        if mode == MPI4PY:
            return replace(self, backend="mpi", launcher=(*self.launcher, "--mpi4py"))
        if mode == TWO_HOSTS:
            launcher = (str(TWO_HOSTS_SCRIPT), *self.launcher, "--hosts", "host0,host1")
            mpi = LIBRARIES[TRANSPORT_MPI].prefix
            environment = {
                "PATH": f"{mpi / 'bin'}{os.pathsep}{self.make_environment()['PATH']}",
                "MPI4PY_LIBMPI": str(mpi / "lib" / "libmpi.so.12"),
            }
            return replace(self, launcher=launcher, is_bound=False, environment=environment)
        return self

    @property
    def prefix(self) -> Path:
        return PEERS_DIRECTORY / self.name

    @property
    def python(self) -> Path:
        return Path(sys.executable) if self.shares_venv else self.prefix / "bin" / "python"

    def can_run(self, pes: int) -> bool:
        return pes <= len(CPUS) or self.oversubscribed is not None

    def make_command(self, pes: int, arguments: list[str]) -> list[str]:
        return [*self.launcher, "-n", str(pes), str(self.python), *arguments]

    def make_environment(self, pes: int = 1) -> dict[str, str]:
        # A peer's environment lacks shmem, and takes the timing loop from the checkout.
        import_paths = [ROOT / "scripts"] if self.shares_venv else [ROOT / "scripts", ROOT]
        return {
            **os.environ,
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
            "OPENBLAS_NUM_THREADS": "1",  # idle BLAS threads spin after NumPy is imported
            **self.environment,
            **(self.oversubscribed or {} if pes > len(CPUS) else {}),
        }

    def install(self) -> None:
        """Create a peer's environment, with shmem's NumPy version, unless it is up to date."""
        if self.shares_venv:
            if missing := [package for package in self.packages if find_spec(package) is None]:
                raise ComparisonError(f"{self.title} needs `pip install {' '.join(missing)}`")
            return
        if UNPACKED_PEERS:
            if not self.python.exists():
                raise ComparisonError(f"MPI_PEERS lacks {self.title}: there is no {self.python}")
            return
        requirements = [*self.packages, f"numpy=={version('numpy')}"]
        stamp_file = self.prefix / "installed.txt"
        if stamp_file.exists() and stamp_file.read_text().split() == requirements:
            return
        print(f"Installing {self.title} in {self.prefix}", file=sys.stderr)
        if not self.python.exists():
            subprocess.run(self._make_venv_command(), check=True)
        pip = [str(self.python), "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(pip, env=self.make_environment(), check=True)
        stamp_file.write_text("\n".join(requirements))

    def _make_venv_command(self) -> list[str]:
        if not self.conda_packages:
            return [sys.executable, "-m", "venv", str(self.prefix)]
        if shutil.which("micromamba") is None:
            raise ComparisonError(f"installing {self.title} needs micromamba on PATH")
        python = "python={}.{}".format(*sys.version_info)
        create = ["micromamba", "create", "-qy", "-p", str(self.prefix), "-c", "conda-forge"]
        return [*create, python, "pip", *self.conda_packages]

    def get_version(self) -> str:
        """Return the version of the first of a peer's packages."""
        if self.shares_venv:
            return version(self.packages[0])
        paths = [str(path) for path in self.prefix.glob("lib/python*/site-packages")]
        return next((each.version for each in distributions(name=self.packages[0], path=paths)), "")


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(CPUS)} cores ({model[1] if model else platform.machine()})"


_OPEN_MPI_FLAGS = ["--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
_MPI_PACKAGES = ("mpi4py", "ml_dtypes")

_LIBRARIES = [
    Library(SHMEM, "shmem", "shmem", ["shmemrun"], "SHMEM_PE", shares_venv=True),
    Library(
        "intel",
        "Intel MPI",
        "mpi",
        ["mpiexec"],
        "PMI_RANK",
        packages=("impi-rt", *_MPI_PACKAGES),
        environment={"I_MPI_FABRICS": "shm", "I_MPI_PIN": "0"},
        without_cma={"I_MPI_SHM_CMA": "0"},
    ),
    Library(
        "openmpi",
        "Open MPI",
        "mpi",
        ["mpiexec", *_OPEN_MPI_FLAGS, "--mca", "pml", "ob1", "--mca", "btl", "self,sm"],
        "OMPI_COMM_WORLD_RANK",
        packages=("openmpi", *_MPI_PACKAGES),
        oversubscribed={"OMPI_MCA_mpi_yield_when_idle": "1"},
        without_cma={"OMPI_MCA_smsc": "^cma"},
    ),
    Library(
        "mpich",
        "MPICH",
        "mpi",
        ["mpiexec"],
        "PMI_RANK",
        packages=("mpich", *_MPI_PACKAGES),
        oversubscribed=None,  # it never yields a core
        without_cma={"MPIR_CVAR_CH4_CMA_ENABLE": "0"},
    ),
    Library(
        "shmem4py",
        "shmem4py",
        "shmem4py",
        ["oshrun", *_OPEN_MPI_FLAGS],
        "OMPI_COMM_WORLD_RANK",
        packages=("shmem4py",),
        conda_packages=("openmpi=4.1.6", "ucx"),  # it does not build against Open MPI 5
        environment={"OSHCC": "oshcc", "OSHMEM_CC": "gcc"},
    ),
    Library(
        "gloo",
        "PyTorch",
        "gloo",
        ["shmemrun"],
        "RANK",
        packages=("torch",),
        shares_venv=True,
        is_bound=False,
        environment={"GLOO_SOCKET_IFNAME": "lo"},
    ),
    Library("numpy", "NumPy", "numpy", ["shmemrun"], "SHMEM_PE", ("numpy",), shares_venv=True),
    # Across hosts. It runs in shmem's job, each cell right after shmem's.
    Library("flat", "flat mpi4py", "mpi", ["shmemrun"], "", ("mpi4py",), shares_venv=True),
]
LIBRARIES = {library.name: library for library in _LIBRARIES}
PEERS = [name for name in LIBRARIES if name != SHMEM]
MPI_LIBRARIES = ("intel", "openmpi", "mpich")
