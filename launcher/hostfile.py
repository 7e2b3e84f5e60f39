"""Host lists and host files, in the syntax of Open MPI, Hydra and Slurm."""

import ipaddress
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_MAX_HOSTS = 65536
_ENTRY = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[\w:.%-]+)\])"
    r"(?::(?P<slots>\d{1,9}))?(?::(?P<interface>[a-z][\w.-]*))?",
    re.ASCII | re.IGNORECASE,
)
_RANGES = re.compile(r"\[([\d,-]+)\]", re.ASCII)
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?\*/", re.DOTALL)
_LIST_SEPARATOR = re.compile(r",(?![^\[]*\])")  # a comma outside brackets
_FIELD_NAMES = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **{f"max_{name}": "max_slots" for name in ("slots", "cpu", "count")},
    **{f"{name}_max": "max_slots" for name in ("slots", "cpu", "count")},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    "binding": "binding",
}
_IGNORED_FIELDS = {
    *("ifhn", "iface", "boards", "sockets", "sockets_per_board", "cores", "cores_per_socket"),
}
_SSH_PORT = "22"


@dataclass(frozen=True)
class Host:
    """The fields of a host's entries."""

    slots: int | None = None  # None if the user gave no count
    max_slots: int | None = None  # the limit under --oversubscribe
    binding: str | None = None  # in place of --bind-to
    ignored_fields: frozenset[str] = frozenset()


# The keys have the form [USER@]HOST.
type Hosts = dict[str, Host]


def is_local_host(name: str) -> bool:
    node_name = os.uname().nodename.lower()
    return name in ("localhost", "127.0.0.1", "::1", node_name, node_name.partition(".")[0])


def parse_hosts(text: str) -> Hosts:
    """Parse a host list such as `a,b:2,node[01-04]`."""
    entries = _LIST_SEPARATOR.split(text)
    return _merge_entries([(entry, repr(entry.strip())) for entry in entries], repr(text))


def read_text_file(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path} as UTF-8 text: {error}") from None


def read_hostfile(path: str) -> Hosts:
    """Read lines such as `a`, `a:2` and `a slots=2`."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), read_text_file(path))
    lines = enumerate(text.split("\n"), 1)
    return _merge_entries(
        [(line, f"{path}, line {number}: {line.strip()!r}") for number, line in lines], path
    )


def read_allocation() -> Hosts | None:
    """Return the hosts of the Slurm or PBS batch job that runs this command, if there is one."""
    # In a job step or a PE, every task may be starting a job of its own.
    if os.environ.keys() & {"SLURM_STEP_NUM_TASKS", "PMI_RANK", "PMIX_RANK", "RANK"}:
        return None
    if (names := os.getenv("SLURM_JOB_NODELIST")) and (tasks := os.getenv("SLURM_TASKS_PER_NODE")):
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks)  # as in "4(x2),3"
        counts = [int(count) for count, repeat in runs for _ in range(int(repeat or 1))]
        return dict(zip(parse_hosts(names), map(Host, counts), strict=False))
    return read_hostfile(path) if (path := os.getenv("PBS_NODEFILE")) else None


def _merge_entries(entries: list[tuple[str, str]], source: str) -> Hosts:
    hosts: Hosts = {}
    excluded_names = set()
    for entry, location in entries:
        words = re.sub(r"\s*=\s*|\s*:\s*(?=\d+(?:\s|$))", lambda m: m[0].strip(), entry).split()
        try:
            for word in _expand_ranges(words[0]) if words else ():
                name, host = _parse_entry(word.removeprefix("^"), words[1:])
                if word.startswith("^"):
                    excluded_names.add(name)
                else:
                    hosts[name] = _add_slots(hosts[name], host) if name in hosts else host
        except ValueError as error:
            raise ValueError(f"{location} {error}") from None
    if not hosts.keys() - excluded_names:
        raise ValueError(f"{source} names no host")
    return {name: host for name, host in hosts.items() if name not in excluded_names}


def _add_slots(first: Host, second: Host) -> Host:
    """Merge two entries of one host. Schedulers list a host once for each slot."""
    return Host(
        (first.slots or 1) + (second.slots or 1),
        first.max_slots and second.max_slots and first.max_slots + second.max_slots,
        first.binding or second.binding,
        first.ignored_fields | second.ignored_fields,
    )


def _expand_ranges(word: str) -> list[str]:
    """Expand `node[01-03,7]`, keeping the width of each range's first number."""
    prefix, *parts = _RANGES.split(word)
    words = [prefix]
    for ranges, suffix in zip(parts[::2], parts[1::2], strict=True):
        numbers = expand_number_list(ranges, _MAX_HOSTS // len(words))
        words = [start + number + suffix for start in words for number in numbers]
    return words


def expand_number_list(text: str, max_count: int = _MAX_HOSTS) -> list[str]:
    """Return the numbers of a list such as `08-10,15`."""
    numbers: list[str] = []
    for item in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item.strip(), re.ASCII)
        if not (match and (values := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise ValueError(f"has the invalid range {item!r}; write it like 0-3,7")
        if len(numbers) + len(values) > max_count:
            raise ValueError(f"has more than {_MAX_HOSTS} entries")
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers


def _parse_entry(word: str, field_words: Iterable[str]) -> tuple[str, Host]:
    user, at, address = word.rpartition("@")
    is_bare_ipv6 = "[" not in address and ("::" in address or address.count(":") >= 7)
    if not (match := _ENTRY.fullmatch(f"{user}{at}[{address}]" if is_bare_ipv6 else word)) or (
        match["interface"] and not match["slots"]
    ):
        raise ValueError("is not a host; write it like node1, node1:4, [::1]:4 or node1 slots=4")
    try:
        name = str(ipaddress.IPv6Address(match["ipv6"])) if match["ipv6"] else match["name"].lower()
    except ValueError as error:
        raise ValueError(f"has an invalid IPv6 address: {error}") from None

    fields = {key: match[key] for key in ("slots", "user") if match[key]}
    ignored = {"interface"} if match["interface"] else set()
    for field in field_words:
        key, _, value = field.partition("=")
        key = key.lower().replace("-", "_")
        if key == "port" and value != _SSH_PORT:
            raise ValueError("sets a port, which mpiexec cannot use; set it in ~/.ssh/config")
        if value and key in ("port", *_IGNORED_FIELDS):
            ignored.add(key)
        elif not value or key not in _FIELD_NAMES:
            raise ValueError(f"has the unknown field {field!r}; write it like node1 slots=4")
        elif fields.setdefault(_FIELD_NAMES[key], value) != value:
            raise ValueError(f"gives the {_FIELD_NAMES[key]} twice")
    slots, max_slots = (_parse_slots(fields.get(key)) for key in ("slots", "max_slots"))
    if slots and max_slots and slots > max_slots:
        raise ValueError("has more slots than max_slots")
    if "user" in fields:
        if not re.fullmatch(r"\w[\w.-]*", fields["user"]):
            raise ValueError("has an invalid user name")
        name = f"{fields['user']}@{name}"
    return name, Host(slots or max_slots, max_slots, fields.get("binding"), frozenset(ignored))


def _parse_slots(text: str | None) -> int | None:
    if text is not None and not (text.isdecimal() and int(text)):
        raise ValueError(f"has {text!r} slots; give a number from 1, or leave the host out")
    return None if text is None else int(text)
