"""Translation of the options of Open MPI's mpirun and of Hydra's mpiexec into shmemrun's own."""

import argparse
import os
import re
import shlex
from typing import NamedTuple

from shmem.launcher.hostfile import read_text_file

OPEN_MPI, HYDRA = "Open MPI", "Hydra"

# Values attached to a short option that cannot be one of mpirun's single-dash long options.
_ATTACHED_VALUE = re.compile(r"-n\d+|-H.+|-x([A-Z_].*|.*=.*)", re.DOTALL)
# The names in these tables have no leading dashes. "{}" is the option's value.
_SYNONYMS = {
    **dict.fromkeys(("c", "n"), "-n {}"),
    **dict.fromkeys(("N", "npernode"), "--pes-per-host={}"),
    **dict.fromkeys(("l", "prepend-rank"), "--tag-output"),
    **dict.fromkeys(("display-map", "print-rank-map"), "--report-bindings"),
    **dict.fromkeys(("genvall", "envall"), ""),
    **dict.fromkeys(("bynode", "rr"), "--map-by=node"),
    **{f"by{unit}": f"--map-by={unit}" for unit in ("slot", "core", "socket")},
    **{f"bind-to-{unit}": f"--bind-to={unit}" for unit in ("none", "core", "socket")},
    # Hydra starts again at the first host when the slots are used up.
    **dict.fromkeys(("ppn", "perhost"), "--pes-per-host={} --oversubscribe"),
    "f": "--hostfile={} --oversubscribe",
    "prepend-pattern": "--tag-output",
    "default-hostfile": "--hostfile={}",
    "pernode": "--pes-per-host=1",
    "npersocket": "--map-by=ppr:{}:socket",
    "cpus-per-rank": "--cpus-per-proc={}",
    "cpu-list": "--cpu-set={}",
    "mapby": "--map-by={}",
    "bindto": "--bind-to={}",
    "rankby": "--rank-by={}",
    "skip-launch-node": "--nolocal",
    "output-filename": "--log-dir={}",
    "s": "--stdin={}",
    "wd": "--wdir={}",
    "V": "--version",
}
_MCA_OPTIONS = ("mca", "gmca", "omca", "gomca", "prtemca", "pmixmca", "gpmixmca")
_MCA_SYNONYMS = {
    **dict.fromkeys(("rmaps_base_mapping_policy", "rmaps_default_mapping_policy"), "--map-by"),
    **dict.fromkeys(("rmaps_base_ranking_policy", "rmaps_default_ranking_policy"), "--rank-by"),
    **dict.fromkeys(("hwloc_base_binding_policy", "hwloc_default_binding_policy"), "--bind-to"),
}
_OUTPUT_SYNONYMS = {
    **dict.fromkeys(("tag", "rank", "tag-detailed", "tag-fullname"), "--tag-output"),
    **dict.fromkeys(("merge", "merge-stderr-to-stdout"), "--merge-stderr-to-stdout"),
    **dict.fromkeys(("dir", "directory"), "--log-dir"),
}
# Each entry has the launcher that takes the option in a multi-host job, and its count of values.
_TUNING_OPTIONS = {
    **dict.fromkeys(_MCA_OPTIONS, (OPEN_MPI, 2)),
    **dict.fromkeys(("prefix", "tune", "am", "launch-agent"), (OPEN_MPI, 1)),
    "noprefix": (OPEN_MPI, 0),
    **dict.fromkeys(("launcher", "launcher-exec", "bootstrap", "bootstrap-exec"), (HYDRA, 1)),
    **dict.fromkeys(("iface", "rmk", "localhost", "demux"), (HYDRA, 1)),
    **dict.fromkeys(("enable-x", "disable-x", "disable-hostname-propagation"), (HYDRA, 0)),
    **dict.fromkeys(("display", "runtime-options", "tmpdir", "stream-buffering"), ("", 1)),
    **dict.fromkeys(("topolib", "usize", "nameserver", "memory-alloc-kinds"), ("", 1)),
    **dict.fromkeys(
        (
            *("v", "verbose", "show-progress", "debug-daemons", "leave-session-attached"),
            *("display-allocation", "display-devel-map", "display-topo", "prot"),
            *("timestamp-output", "prepend-timestamp", "ordered-output", "print-all-exitcodes"),
            *("get-stack-traces", "report-state-on-timeout", "silent-abort"),
            *("use-hwthread-cpus", "hetero-nodes", "novm", "genvnone", "envnone"),
        ),
        ("", 0),
    ),
}
_UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("rf", "rankfile", "rankmap"), "use --hosts for each program, and --bind-to"),
    **dict.fromkeys(("binding", "cpu-bind", "membind"), "use --bind-to"),
    **dict.fromkeys(("outfile-pattern", "errfile-pattern"), "use --log-dir"),
    **dict.fromkeys(("disable-auto-cleanup", "enable-recovery"), "a failed PE ends the job"),
}


class TuningOption(NamedTuple):
    """An option that has no effect, except that a multi-host job passes it to `launcher`."""

    launcher: str
    words: list[str]


def split_sections(arguments: list[str]) -> list[list[str]]:
    """Return the arguments of each program, which lone colons separate."""
    sections: list[list[str]] = [[]]
    for argument in arguments:
        if argument == ":":
            sections.append([])
        else:
            sections[-1].append(argument)
    return sections


class Translator:
    """Rewrites the options before each program. The methods raise ValueError."""

    def __init__(self, actions: list[argparse.Action]) -> None:
        self._actions = {name: action for action in actions for name in action.option_strings}
        self._app_paths: set[str] = set()
        self.tuning_options: list[TuningOption] = []

    def translate(self, section: list[str]) -> list[list[str]]:
        """Return `section` in shmemrun's syntax, or several sections if it names an app file.

        An unknown option is an error. argparse would read `-map-by` as `-m ap-by`.
        """
        translated, rest = [], list(section)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            argument = rest.pop(0)
            option, equals, value = argument.partition("=")
            name = option.removeprefix("-").removeprefix("-")
            if action := self._actions.get(option) or self._actions.get(f"-{option}"):
                translated.append(argument if option in self._actions else f"-{argument}")
                if action.nargs == argparse.REMAINDER:
                    break
                if action.nargs != 0 and not equals and rest:
                    translated.append(rest.pop(0))
            elif _ATTACHED_VALUE.fullmatch(argument):
                translated.append(argument)
            else:
                rest[:0] = [value] if equals else []
                if name in ("app", "configfile"):
                    first, *others = self._read_app_file(*_take_values(option, rest, 1))
                    return [[*translated, *first, *rest], *others]
                translated += self._translate_option(option, name, rest)
        return [translated + rest]

    def _read_app_file(self, path: str) -> list[list[str]]:
        lines = (shlex.split(line, comments=True) for line in read_text_file(path).splitlines())
        sections = [section for line in lines for section in split_sections(line) if section]
        if path in self._app_paths:
            raise ValueError(f"the app file {path} is named twice")
        self._app_paths.add(path)
        return [each for section in sections for each in self.translate(section)] or [[]]

    def _translate_option(self, option: str, name: str, rest: list[str]) -> list[str]:
        """Return the replacement of `option`, and remove its values from `rest`."""
        if name in _SYNONYMS:
            has_value = "{}" in _SYNONYMS[name] or name == "prepend-pattern"
            values = _take_values(option, rest, int(has_value))
            return [word.format(*values) for word in _SYNONYMS[name].split()]
        if name in ("genv", "env"):  # NAME VALUE, or NAME=VALUE
            assignment = "=".join(_take_values(option, rest, 1 if "=" in "".join(rest[:1]) else 2))
            return ["-x" if name == "genv" else "--program-variable", assignment]
        if name in ("genvlist", "envlist"):
            return _export_variables(_take_values(option, rest, 1)[0].split(","))
        if name == "path":
            directory = os.path.abspath(_take_values(option, rest, 1)[0])
            return ["-x", f"PATH={directory}{os.pathsep}{os.environ.get('PATH', os.defpath)}"]
        if name == "output":
            directives = _take_values(option, rest, 1)[0].split(",")
            return [word for each in directives for word in self._translate_output(each)]
        if name in _UNSUPPORTED_OPTIONS:
            raise ValueError(f"{option} is not supported: {_UNSUPPORTED_OPTIONS[name]}")
        if name not in _TUNING_OPTIONS:
            raise ValueError(f"unknown option {option}")
        launcher, value_count = _TUNING_OPTIONS[name]
        values = _take_values(option, rest, value_count)
        if name in _MCA_OPTIONS and (replacement := _translate_mca_parameter(*values)):
            return replacement
        dashes = "--" if launcher == OPEN_MPI else option.removesuffix(name)
        self.tuning_options.append(TuningOption(launcher, [dashes + name, *values]))
        return []

    def _translate_output(self, directive: str) -> list[str]:
        name, equals, value = directive.partition("=")
        if option := _OUTPUT_SYNONYMS.get(name.lower()):
            return [option + equals + re.sub(r"(?i):(no)?copy$", "", value)]
        if equals:
            raise ValueError(f"--output {directive} is not supported: use --log-dir")
        self.tuning_options.append(TuningOption("", ["--output", directive]))
        return []


def _take_values(option: str, rest: list[str], count: int) -> list[str]:
    if len(rest) < count:
        raise ValueError(f"{option} needs {count} value{'s' * (count > 1)}")
    return [rest.pop(0) for _ in range(count)]


def _export_variables(entries: list[str]) -> list[str]:
    return [word for entry in filter(None, entries) for word in ("-x", entry)]


def _translate_mca_parameter(name: str, value: str) -> list[str]:
    """Return the options that an MCA parameter stands for, if it is more than tuning."""
    if name in _MCA_SYNONYMS:
        return [f"{_MCA_SYNONYMS[name]}={value}"]
    if name == "mca_base_env_list":
        return _export_variables(value.split(";"))
    is_enabled = value.lower() in ("1", "true", "yes")
    return ["--oversubscribe"] if name == "rmaps_base_oversubscribe" and is_enabled else []
