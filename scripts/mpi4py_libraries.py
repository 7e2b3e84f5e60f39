"""Run the tests of libraries that use mpi4py, unchanged, under `shmemrun --mpi4py`.

The libraries come from PyPI. Building mpi4py-fft needs a C compiler and FFTW (libfftw3-dev).
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from mpi4py_conformance import download_source, make_launch_command


class Library(NamedTuple):
    requirement: str
    dependencies: list[str]  # beyond those of shmem's test extra
    commands: list[list[str]]  # Python's arguments, in the source directory


LIBRARIES = {
    "schwimmbad": Library(
        "schwimmbad==0.4.2",
        ["dill", "multiprocess"],
        [["tests/test_mpi.py"], ["tests/test_mpi_with_dill.py"]],
    ),
    "mpi4py-fft": Library(
        "mpi4py-fft==2.0.6",
        [],
        [["tests/test_pencil.py"], ["tests/test_darray.py"], ["tests/test_mpifft.py"]],
    ),
    "pylops-mpi": Library(
        "pylops-mpi==0.8.0",
        ["scipy", "pylops", "pyproximal", "pytest-mpi", "mpi4py-fft==2.0.6"],
        # Its conftest.py only labels the tests, through a private name that pytest 9.2 lacks.
        [["-m", "pytest", "-q", "--with-mpi", "--noconftest", "-p", "no:cacheprovider", "tests"]],
    ),
}


def install_packages(requirements, directory):
    """Install without dependencies, which would hide this environment's NumPy or add mpi4py."""
    for requirement in requirements:
        name = requirement.partition("==")[0].replace("-", "_")
        if not any(directory.glob(f"{name}-*.dist-info")):
            options = ["--quiet", "--no-deps", "--target", directory]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, requirement], check=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=LIBRARIES, help="default: all")
    parser.add_argument("-n", type=int, default=2, dest="n_pes", help="default: 2")
    parser.add_argument("--mpi", choices=("shmem", "openmpi"), default="shmem")
    parser.add_argument("--directory", type=Path, default=Path("output/conformance"), help="cache")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    site = args.directory.resolve() / "site"
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONSAFEPATH": "1"}
    failure_count = 0
    for name in args.names or LIBRARIES:
        library = LIBRARIES[name]
        install_packages([*library.dependencies, library.requirement], site)
        source = download_source(library.requirement, args.directory)
        for arguments in library.commands:
            command = [*make_launch_command(args.mpi, args.n_pes), *arguments]
            status = subprocess.run(command, cwd=source, env=environment).returncode
            print(f"{name} {' '.join(arguments)}: {'FAILED' if status else 'passed'}", flush=True)
            failure_count += bool(status)
    return int(bool(failure_count))


if __name__ == "__main__":
    sys.exit(main())
