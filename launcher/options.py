"""Parsing shmemrun's command line into job options and a command for each PE."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import shmem
from shmem.bootstrap.address import parse_address
from shmem.launcher import hostfile
from shmem.launcher.hostfile import Host
from shmem.launcher.mpirun_syntax import Translator, split_sections
from shmem.launcher.placement import Placement, parse_count
from shmem.launcher.rendezvous import check_pe_count
from shmem.system.settings import parse_heap_size, parse_seconds

_PROGRAM_OPTIONS = ("count", "module", "exports", "own_exports", "wdir", "host_lists", "hosts")
_EPILOG = """\
PROGRAM is a .py file, -m MODULE, or any executable. In the command, {pe}, {n_pes} and {ipport}
are replaced, and {:} stands for a colon. A lone colon starts another program in the same job:

    shmemrun -n 1 server.py : -n 3 client.py --id {pe}

The options of Open MPI's mpirun and Hydra's mpiexec work too, such as -ppn, -genv and --mca.
"""


class _StoreOnce(argparse.Action):
    """Stores a value, and rejects a second, different one, which would silently replace it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "given twice with different values")
        setattr(namespace, self.dest, value)


def _make_argument_type(
    convert: Callable[[str], object], check: Callable = bool
) -> Callable[[str], object]:
    """Return an argparse type that preserves the message of a ValueError."""

    def parse(text: str) -> object:
        try:
            check(value := convert(text))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return value

    return parse


def _check_directory(path: str) -> None:
    if not os.path.isdir(path):
        raise ValueError(f"{path!r} is not a directory")


def _parse_variable(text: str) -> dict[str, str | None]:
    """Parse NAME=VALUE, NAME or PREFIX*. The value is None for a NAME that is not set."""
    name, equals, value = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME or NAME=VALUE, not {text!r}")
    if equals:
        return {name: value}
    if name.endswith("*"):
        return {each: os.environ[each] for each in os.environ if each.startswith(name[:-1])}
    return {name: os.environ.get(name)}


def _parse_stdin_target(text: str) -> int | str:
    if (target := text.strip().lower()) in ("all", "none"):
        return target
    if not target.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a PE's number, all or none, not {text!r}")
    return int(target)


def _build_parser() -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    parser = argparse.ArgumentParser(
        prog="shmemrun",
        usage="shmemrun -n N [options] PROGRAM [ARGS...] [: -n N [options] PROGRAM [ARGS...]]...",
        description="Start a program on N PEs, of this host or of several.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    actions: list[argparse.Action] = []

    def add(*names: str, action: Any = _StoreOnce, **options: Any) -> None:
        actions.append(group.add_argument(*names, action=action, **options))

    group = parser.add_argument_group("for each program")
    count_type = _make_argument_type(int, check_pe_count)
    add("-n", "-np", "--np", dest="count", metavar="N", type=count_type, help="the number of PEs")
    add("-m", dest="module", action="store", nargs=argparse.REMAINDER, help="run a Python module")
    variable = {"metavar": "NAME[=VALUE]", "type": _parse_variable, "action": "append"}
    help_text = "set an environment variable; all others are passed on too"
    add("-x", dest="exports", help=help_text, **variable)
    add("--program-variable", dest="own_exports", help=argparse.SUPPRESS, **variable)
    directory = _make_argument_type(os.path.abspath, _check_directory)
    add("--wdir", metavar="DIR", type=directory, help="the working directory")
    add(
        *("--hosts", "--host", "-H"),
        dest="host_lists",
        metavar="A,B:N",
        type=_make_argument_type(str, hostfile.parse_hosts),
        action="append",
        help="run there; other hosts need mpiexec",
    )
    add(
        *("--hostfile", "--machinefile"),
        dest="hosts",
        metavar="FILE",
        type=_make_argument_type(hostfile.read_hostfile),
        help="the same, a host per line",
    )
    add("command", action="store", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    group = parser.add_argument_group("for the job")
    add("--mpi4py", action="store_true", help="make `import mpi4py` give shmem's implementation")
    address, size = _make_argument_type(parse_address), _make_argument_type(str, parse_heap_size)
    add("--ipport", metavar="IP:PORT", type=address, help="where PEs meet (a free local port)")
    add("--heap-size", metavar="SIZE", type=size, help="the heap of each PE, such as 512M")
    add("--stdin", metavar="PE|all|none", type=_parse_stdin_target, help="who gets the input (0)")
    add("--tag-output", action="store_true", help="start each line with its PE's number")
    add("--merge-stderr-to-stdout", action="store_true", help="write all output to stdout")
    add("--log-dir", metavar="DIR", help="also write DIR/pe<N>.stdout and DIR/pe<N>.stderr")
    add("--trace", metavar="FILE", help="write a timeline of all PEs for Perfetto (Chrome JSON)")
    for flag, help_text in (
        ("--timeout", "after this long, print the PEs' Python stacks and end the job"),
        ("--shutdown-timeout", "the time from SIGTERM to SIGKILL (30; 2 after a PE has failed)"),
    ):
        add(flag, metavar="SECONDS", type=_make_argument_type(parse_seconds), help=help_text)
    add("--no-fork", action="store_true", help="start a new interpreter for every Python PE")
    add("-q", "--quiet", action="store_true", help="do not name the options that have no effect")
    add("--allow-run-as-root", action="store_true", help=argparse.SUPPRESS)
    add("--info", action="store_true", help="print settings, cores, memory and cache, and exit")
    add("--version", action="version", version=f"shmemrun {shmem.__version__}")
    add("-h", "--help", action="help", help="print this text and exit")

    group = parser.add_argument_group("for the placement, as in mpirun")
    for flag, help_text in (
        ("--bind-to", "pin each PE to a core, hwthread, l3cache, numa or package (none)"),
        ("--map-by", "distribute PEs by slot, node or such a unit; also ppr:N:UNIT and :PE=N"),
        ("--rank-by", "number the PEs by slot, node or core"),
    ):
        add(flag, metavar="UNIT", type=str.lower, help=help_text)
    count_type = _make_argument_type(parse_count)
    add("--pes-per-host", metavar="N", type=count_type, help="put N PEs on each host")
    add("--cpus-per-proc", metavar="N", type=count_type, help="pin each PE to N CPUs")
    add("--cpu-set", metavar="LIST", help="use only these cores, such as 0-3,8")
    add("--oversubscribe", action="store_true", help="allow more PEs than the hosts have slots")
    add("--nooversubscribe", action="store_true", help="allow no more PEs than slots or cores")
    add("--nolocal", action="store_true", help="put no PE on this host")
    add("--report-bindings", action="store_true", help="print the CPUs that each PE may use")
    return parser, actions


def parse_arguments(arguments: list[str]) -> tuple[argparse.Namespace, list[argparse.Namespace]]:
    """Return the job's options, and for each PE its program's options, `host` and `binding`."""
    parser, actions = _build_parser()
    job, translator = argparse.Namespace(), Translator(actions)
    programs: list[argparse.Namespace] = []
    try:
        for words in split_sections(arguments):
            for section in translator.translate(words):
                vars(job).update(dict.fromkeys(_PROGRAM_OPTIONS))
                parser.parse_args(section, job)
                if job.info:
                    return job, []
                programs.append(_make_program(job, programs[0] if programs else None))
        pes = _place_pes(job, programs)
        if isinstance(job.stdin, int) and job.stdin >= len(pes):
            raise ValueError(f"--stdin {job.stdin}: the job has PEs 0 to {len(pes) - 1}")
        if not job.timeout and (text := os.environ.get("MPIEXEC_TIMEOUT")):
            job.timeout = parse_seconds(text) if text.strip() not in ("0", "-1") else None
    except ValueError as error:
        parser.error(str(error))
    job.timeout, job.stdin = job.timeout or math.inf, job.stdin or 0
    job.tuning_options = translator.tuning_options
    job.ignored = [name for program in programs for name in program.ignored]
    return job, pes


def print_ignored_options(job: argparse.Namespace, launcher: str | None = None) -> None:
    """Name the options that have no effect, given the MPI `launcher` that the job uses."""
    tuning = [" ".join(each.words) for each in job.tuning_options if each.launcher != launcher]
    if (names := dict.fromkeys(tuning + job.ignored)) and not job.quiet:
        print(f"shmemrun: no effect here: {'; '.join(names)}", file=sys.stderr)


def _make_program(job: argparse.Namespace, first: argparse.Namespace | None) -> argparse.Namespace:
    """Return the options of the section just parsed. `first` is the job's first program."""
    command, hosts = job.command, job.hosts
    if job.module is not None:
        # argparse assigns "--" and all later arguments to the positional argument.
        command = job.module and [sys.executable, "-m", *job.module, *command]
    elif command[:1] == ["--"]:
        del command[0]
    if not command:
        raise ValueError("name a program to run")
    if job.host_lists:
        listed = hostfile.parse_hosts(",".join(job.host_lists))
        if hosts and (unknown := listed.keys() - hosts.keys()):
            raise ValueError(
                f"--hosts selects among the host file's hosts, which lack {min(unknown)}"
            )
        hosts = {
            name: hosts[name] if hosts and not own.slots else own for name, own in listed.items()
        }
    exports = [*(first.exports if first else ()), *(job.exports or ())]
    variables = {
        name: value for each in exports + (job.own_exports or []) for name, value in each.items()
    }
    ignored = [f"-x {name} (not set)" for name, value in variables.items() if value is None]
    fields = {field for host in (hosts or {}).values() for field in host.ignored_fields}
    return argparse.Namespace(
        count=job.count,
        command=command,
        exports=exports,
        variables={name: value for name, value in variables.items() if value is not None},
        wdir=job.wdir or (first and first.wdir),
        hosts=hosts,
        ignored=ignored + [f"the hosts' {field} field" for field in sorted(fields)],
    )


def _place_pes(
    job: argparse.Namespace, programs: list[argparse.Namespace]
) -> list[argparse.Namespace]:
    default_hosts = programs[0].hosts
    if not default_hosts and (default_hosts := hostfile.read_allocation()):
        job.oversubscribe = True  # a batch job often asks for one task with many cores
    placement = Placement(job)
    for program in programs:
        if program.count is None and (program.hosts or len(programs) == 1):
            program.count = placement.count_slots(program.hosts or default_hosts)
        if program.count is None:
            raise ValueError(f"give the number of PEs with -n N before {program.command[0]}")
    check_pe_count(sum(program.count for program in programs))
    # The first program's hosts serve the whole job, unless a later one has its own.
    has_own_hosts = any(program.hosts for program in programs[1:])
    pes = []
    for group in [[program] for program in programs] if has_own_hosts else [programs]:
        members = [program for program in group for _ in range(program.count)]
        hosts = group[0].hosts or default_hosts or {}
        names = placement.assign_hosts(hosts, len(members))
        for program, name in zip(members, names, strict=True):
            binding = placement.get_binding(hosts.get(name, Host()))
            pes.append(argparse.Namespace(**vars(program), host=name, binding=binding))
    return pes
