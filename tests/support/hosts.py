"""Run jobs across hosts that are network namespaces."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from processes import ROOT, SHMEM_IMPORTS, SHMEMRUN, run_command, write_program

MPI_LIBRARIES = {"mpich": "libmpi.so.12", "openmpi": "libmpi.so.40"}
TWO_HOSTS = ROOT / "scripts" / "two_hosts.sh"
NO_PERMISSION_STATUS = 77


def run_in_namespaces(*command, mpi="mpich", **variables):
    """Run `command` on host0, with the launcher and the library of `mpi`."""
    prefix = Path(sys.prefix, "mpi", mpi)
    if not (prefix.exists() and importlib.util.find_spec("mpi4py")):
        pytest.skip("requires the mpi extra and scripts/install_mpi_launchers.sh")
    environment = {
        **os.environ,
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "MPI4PY_LIBMPI": str(prefix / "lib" / MPI_LIBRARIES[mpi]),
        **variables,
    }
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        environment.pop(name, None)
    result = run_command([TWO_HOSTS, *command], env=environment)
    if result.returncode == NO_PERMISSION_STATUS:
        pytest.skip("requires permission to create namespaces")
    return result


def run_on_hosts(hosts, *arguments, **options):
    return run_in_namespaces(*SHMEMRUN, "--hosts", hosts, *arguments, **options)


def run_source_on_hosts(hosts, directory, source, **options):
    """Run `source` after the job has started, with `pe` defined."""
    program = write_program(directory, source, prelude=SHMEM_IMPORTS + "pe = shmem.my_pe()\n")
    return run_on_hosts(hosts, program, **options)
