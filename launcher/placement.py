"""`--map-by`, `--bind-to` and `--rank-by`: the host of each PE, and the binding on that host."""

import argparse
import math
import re
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice

from shmem.launcher.binding import SINGLE_CPU_UNITS, UNITS, Binding
from shmem.launcher.hostfile import Host, Hosts, expand_number_list, is_local_host
from shmem.launcher.rendezvous import count_usable_cores

_UNIT_ALIASES = {"socket": "package", "board": "machine", "rr": "hwthread", "cpu-list": "core"}
_HOST_POLICIES = ("", "slot", "node", "machine")
# These modifiers ask for what always holds here.
_NEUTRAL_MODIFIERS = ("corecpus", "hwtcpus", "inherit", "noinherit", "ordered", "if-supported")


def parse_count(text: str) -> int:
    if not (text.strip().isdecimal() and int(text)):
        raise ValueError(f"{text!r} is not a positive whole number")
    return int(text)


def _normalize_unit(name: str) -> str:
    return _UNIT_ALIASES.get(name) or re.sub(r"^l(\d)[diu]cache$", r"l\1cache", name)


def _make_unsupported_error(option: str, value: str, supported: tuple[str, ...]) -> ValueError:
    return ValueError(f"cannot place PEs as {option} {value} asks; use {', '.join(supported)}")


class Placement:
    """The placement options of `job`. The constructor and the methods raise ValueError."""

    def __init__(self, job: argparse.Namespace) -> None:
        self._pes_per_host: int | None = job.pes_per_host
        self._may_oversubscribe: bool = job.oversubscribe
        self._is_strict: bool = job.nooversubscribe
        self._excludes_local_host: bool = job.nolocal
        self._bind_to: str | None = job.bind_to
        self._is_balanced = self._is_cyclic = False
        self._mapping = Binding(cpus_per_pe=job.cpus_per_proc or 1)
        self._implied_unit = "core" if job.cpus_per_proc else ""
        if job.cpu_set is not None:
            self._set_cores(job.cpu_set)
        self._parse_map_by(job.map_by or "")
        if job.rank_by:
            self._parse_rank_by(job.rank_by)

    def _set_cores(self, text: str) -> None:
        try:
            indexes = [*map(int, expand_number_list(text))]
        except ValueError as error:
            raise ValueError(f"the list of cores {text!r} {error}") from None
        self._mapping = self._mapping._replace(core_indexes=indexes)

    def _parse_map_by(self, text: str) -> None:
        policy, *modifiers = re.split(r":|,(?=[a-z])", text)
        count = 0
        if policy == "ppr" and len(modifiers) >= 2:
            count, (policy, *modifiers) = parse_count(modifiers[0]), modifiers[1:]
        elif policy.startswith("pe-list="):
            policy, modifiers = "core" if "ordered" in modifiers else "", [policy, *modifiers]
        if (unit := _normalize_unit(policy)) in UNITS:
            self._mapping = self._mapping._replace(map_by=unit, pes_per_unit=count)
        elif unit not in _HOST_POLICIES:
            raise _make_unsupported_error("--map-by", text, ("slot", "node", *UNITS, "ppr:N:UNIT"))
        elif count:
            self._pes_per_host = count
        else:
            self._is_balanced = self._is_cyclic = unit == "node"
        for modifier in modifiers:
            match modifier.partition("="):
                case ("pe", "=", value):
                    self._mapping = self._mapping._replace(cpus_per_pe=parse_count(value))
                    self._implied_unit = "core"
                case (value, "", "") if value.isdecimal() and text == self._bind_to:
                    pass  # as in Hydra's `-map-by core:2 -bind-to core:2`
                case ("pe-list", "=", value):
                    self._set_cores(value)
                case ("span", "", ""):
                    self._is_balanced = True
                case ("oversubscribe", "", ""):
                    self._may_oversubscribe = True
                case ("nooversubscribe", "", ""):
                    self._is_strict = True
                case ("nolocal", "", ""):
                    self._excludes_local_host = True
                case _ if modifier not in (*_NEUTRAL_MODIFIERS, "1"):
                    supported = "PE=N", "PE-LIST=CORES", "SPAN", "OVERSUBSCRIBE", "NOLOCAL"
                    raise _make_unsupported_error("--map-by", text, supported)

    def _parse_rank_by(self, text: str) -> None:
        unit = _normalize_unit(text)
        if unit not in ("slot", "node", "fill", *SINGLE_CPU_UNITS, self._mapping.map_by):
            raise _make_unsupported_error("--rank-by", text, ("slot", "node", "fill", "core"))
        self._is_cyclic = unit == "node"
        self._mapping = self._mapping._replace(is_sorted=unit in ("fill", *SINGLE_CPU_UNITS))

    def get_binding(self, host: Host) -> Binding:
        binding = self._mapping._replace(may_overload=self._may_oversubscribe)
        if not (text := (host.binding or self._bind_to or "").lower()):
            # A mapping has no effect without a binding, so it implies one, as in Open MPI.
            bind_to = self._implied_unit or binding.map_by
            return binding._replace(bind_to=bind_to, is_optional=not self._implied_unit)
        policy, *modifiers = text.split(":")
        if policy == "user" and re.fullmatch(r"user:\d+([-+,]\d+)*", text):
            lists = (expand_number_list(each.replace("+", ",")) for each in modifiers[0].split(","))
            return Binding(cpu_lists=[[*map(int, cpus)] for cpus in lists])
        if (unit := _normalize_unit(policy)) not in ("none", "machine", *UNITS):
            raise _make_unsupported_error("--bind-to", text, ("none", *UNITS, "user:0+2,1+3"))
        for modifier in ",".join(modifiers).split(",") if modifiers else ():
            if modifier == "overload-allowed":
                binding = binding._replace(may_overload=True)
            elif modifier.isdecimal() and unit in SINGLE_CPU_UNITS:
                binding = binding._replace(cpus_per_pe=parse_count(modifier))
            elif modifier not in (*_NEUTRAL_MODIFIERS, "1"):
                raise _make_unsupported_error("--bind-to", text, ("core:N", "overload-allowed"))
        return binding._replace(bind_to=unit if unit in UNITS else "")

    def _apply_options(self, hosts: Hosts | None) -> Hosts:
        """Return the usable hosts, each with the number of PEs that it takes."""
        hosts = hosts or {"localhost": Host()}
        if self._excludes_local_host:
            hosts = {name: host for name, host in hosts.items() if not is_local_host(name)}
            if not hosts:
                raise ValueError("--nolocal leaves no host; name others with --hosts or --hostfile")
        # For ppr:N:UNIT, each host checks later that it has as many units as this one.
        count = self._mapping.count_pes() if self._mapping.pes_per_unit else self._pes_per_host
        for name, host in hosts.items():
            if count and host.max_slots and count > host.max_slots:
                raise ValueError(f"cannot put {count} PEs on {name}: max_slots={host.max_slots}")
        if self._is_strict:
            cores = count_usable_cores()
            hosts = {
                name: replace(host, slots=host.slots or cores) if is_local_host(name) else host
                for name, host in hosts.items()
            }
        return {name: replace(host, slots=count or host.slots) for name, host in hosts.items()}

    def count_slots(self, hosts: Hosts | None) -> int | None:
        """Return the default number of PEs, or None if nothing implies one."""
        slots = [host.slots for host in self._apply_options(hosts).values()]
        return sum(count or 1 for count in slots) if hosts or slots[0] else None

    def assign_hosts(self, hosts: Hosts | None, n_pes: int) -> list[str]:
        """Return the host of each PE. Slots fill in order; unsized hosts share the rest evenly."""
        hosts = self._apply_options(hosts)
        unsized_names = [name for name, host in hosts.items() if host.slots is None]
        slot_count = sum(host.slots or 0 for host in hosts.values())
        if n_pes > slot_count and not unsized_names:
            if self._is_strict or not self._may_oversubscribe:
                raise ValueError(
                    f"the hosts have {slot_count} slots, too few for {n_pes} PEs; "
                    "--oversubscribe allows more"
                )
            names = _oversubscribe(hosts, n_pes)
        elif self._is_balanced:
            slots = Counter({name: min(host.slots or n_pes, n_pes) for name, host in hosts.items()})
            names = sorted(_interleave(slots)[:n_pes], key=list(hosts).index)
        else:
            shares = Counter(islice(cycle(unsized_names), max(0, n_pes - slot_count)))
            slots = Counter({name: host.slots or shares[name] for name, host in hosts.items()})
            names = list(islice(slots.elements(), n_pes))
        return _interleave(Counter(names)) if self._is_cyclic else names


def _interleave(counts: Counter[str]) -> list[str]:
    return [name for lap in range(max(counts.values())) for name in counts if lap < counts[name]]


def _oversubscribe(hosts: Hosts, n_pes: int) -> list[str]:
    """Fill the slots again and again, as Hydra does, up to each host's `max_slots`."""
    names: list[str] = []
    while len(names) < n_pes:
        count_before = len(names)
        for name, host in hosts.items():
            room = (host.max_slots or math.inf) - names.count(name)
            names += [name] * int(min(host.slots or 1, room))
        if len(names) == count_before:
            raise ValueError(f"the hosts' max_slots allow {len(names)} PEs, too few for {n_pes}")
    return names[:n_pes]
