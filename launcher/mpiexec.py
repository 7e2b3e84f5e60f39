"""Launching a multi-host job through mpiexec."""

import argparse
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from collections import Counter
from functools import cache
from itertools import groupby
from typing import NoReturn

from shmem.launcher.mpi_wrapper import OPTIONS_VARIABLE, WrapperOptions
from shmem.launcher.mpirun_syntax import HYDRA, OPEN_MPI
from shmem.launcher.options import print_ignored_options
from shmem.launcher.programs import LaunchError, expand_placeholders, resolve_command
from shmem.launcher.supervisor import SHUTDOWN_TIMEOUT_SECONDS, ProcessExit
from shmem.system import linux

_SINGLE_HOST_OPTIONS = ("ipport", "log_dir", "trace")
_TORCH_PORT = 29500
_INTERRUPT_DELAY_SECONDS = 2.0
_FORWARDED_VARIABLES = re.compile(r"SHMEM_|PYTHON|MPI4PY_|NUMBA_|.*_NUM_THREADS$")
_WRAPPER_COMMAND = (sys.executable, "-P", "-m", "shmem.launcher.mpi_wrapper")


def exec_mpiexec(job: argparse.Namespace, programs: list[argparse.Namespace]) -> NoReturn:
    for name in _SINGLE_HOST_OPTIONS:
        if getattr(job, name):
            raise LaunchError(f"--{name.replace('_', '-')} works on one host only", 2)
    path = os.environ.get("PATH", os.defpath)
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts") + os.pathsep + path)
    if mpiexec is None:
        raise LaunchError(
            "a job on several hosts needs mpiexec. On every host, install shmem's mpi extra "
            "and, unless the host has an MPI library, run: pip install mpich",
            127,
        )
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout
    is_open_mpi = "open-mpi" in version.lower() or "Open MPI" in version
    is_intel_mpi = "Intel(R) MPI" in version
    launcher = OPEN_MPI if is_open_mpi else HYDRA
    print_ignored_options(job, launcher)
    hosts = [_resolve_ipv6_address(program.host) for program in programs]
    pe_counts = Counter(hosts)

    command, environment = [mpiexec], dict(os.environ)
    for option in job.tuning_options:
        command += option.words if option.launcher == launcher else []
    # The wrapper binds each PE, so that the options mean the same under every mpiexec.
    if is_intel_mpi:  # it ignores --bind-to, and pins by default
        environment["I_MPI_PIN"] = "0"
    else:
        runs = ",".join(f"{name}:{len(list(run))}" for name, run in groupby(hosts))
        command += ["--bind-to", "none", *([] if is_open_mpi else ["-hosts", runs])]
    if job.tag_output:
        command.append("--tag-output" if is_open_mpi else "-prepend-rank")
    if job.stdin == "none":
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    elif job.stdin:
        if not (is_open_mpi or is_intel_mpi):
            raise LaunchError(f"--stdin {job.stdin}: MPICH's mpiexec gives input only to PE 0", 2)
        command += ["--stdin" if is_open_mpi else "-s", str(job.stdin)]
    if math.isfinite(job.timeout):
        environment["MPIEXEC_TIMEOUT"] = str(math.ceil(job.timeout))
    for pe, (program, host) in enumerate(zip(programs, hosts, strict=True)):
        arguments = expand_placeholders(program.command, pe, len(programs), "")
        if ":" in arguments:
            raise LaunchError("mpiexec cannot pass a lone colon to a program", 2)
        program_path = program.variables.get("PATH", path)
        arguments, executable = resolve_command(arguments, program.wdir, program_path)
        command += [*([":"] if pe else []), "-n", "1", "-wdir", program.wdir or os.getcwd()]
        if is_intel_mpi:  # its -hosts takes no counts
            command += ["-host", host]
        if is_open_mpi:  # it forwards only the variables named with -x
            command += ["--host", f"{host}:{pe_counts[host]}"]
            for name in filter(_FORWARDED_VARIABLES.match, environment):
                command += ["-x", name]
        shutdown_timeout = job.shutdown_timeout or SHUTDOWN_TIMEOUT_SECONDS
        wrapper_options = WrapperOptions(program.binding, job.report_bindings, shutdown_timeout)
        variables = {
            "RANK": pe,
            "WORLD_SIZE": len(programs),
            "LOCAL_RANK": hosts[:pe].count(host),
            "LOCAL_WORLD_SIZE": pe_counts[host],
            "MASTER_ADDR": hosts[0].rpartition("@")[2],
            "MASTER_PORT": os.environ.get("MASTER_PORT", _TORCH_PORT),
            OPTIONS_VARIABLE: json.dumps(wrapper_options),
        }
        for name, value in (variables | program.variables).items():
            command += ["-x", f"{name}={value}"] if is_open_mpi else ["-env", name, str(value)]
        command += [*_WRAPPER_COMMAND, str(pe), str(pe_counts[host]), executable, *arguments[1:]]
    if is_open_mpi:
        sys.exit(_run_open_mpi(command, environment))
    os.execve(mpiexec, command, environment)


@cache
def _resolve_ipv6_address(host: str) -> str:
    """Return a name for an IPv6 `host`, since every mpiexec reads a colon as a slot count."""
    user, at, address = host.rpartition("@")
    if ":" not in address:
        return host
    try:
        return user + at + socket.getnameinfo((address, 0), socket.NI_NAMEREQD)[0]
    except OSError as error:
        raise LaunchError(
            f"mpiexec takes no IPv6 address, and {address} has no host name ({error.strerror}). "
            "Give it one in DNS or /etc/hosts",
            2,
        ) from None


def _run_open_mpi(command: list[str], environment: dict[str, str]) -> int:
    """Run Open MPI's mpiexec, which on SIGTERM kills the PEs before their handlers finish.

    It forwards SIGURG, which processes ignore by default. So the first SIGTERM is sent as SIGURG,
    and each `mpi_wrapper` translates it back.
    """
    launcher = subprocess.Popen(
        command,
        env=environment,
        close_fds=False,
        preexec_fn=lambda: linux.set_parent_death_signal(signal.SIGTERM),
    )
    pidfd = linux.open_pidfd(launcher.pid)
    termination_signals = iter([signal.SIGURG])

    def forward_signal(signum: int, _: object) -> None:
        if signum == signal.SIGTERM:
            signum = next(termination_signals, signal.SIGTERM)
        elif signum == signal.SIGINT:  # a terminal sends it to both, and a second one skips cleanup
            linux.wait_readable([pidfd], _INTERRUPT_DELAY_SECONDS)
        launcher.send_signal(signum)

    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, forward_signal)
    return ProcessExit(launcher.wait()).status
