"""The CPUs of each PE of one host, as `--map-by` and `--bind-to` ask."""

import glob
from collections.abc import Sequence
from typing import NamedTuple

from shmem.system import linux

SINGLE_CPU_UNITS = ("core", "hwthread")
UNITS = (*SINGLE_CPU_UNITS, "l1cache", "l2cache", "l3cache", "numa", "package")
_CPU_DIRECTORY = "/sys/devices/system/cpu"


class Binding(NamedTuple):
    """`bind_to` and `map_by` are each one of `UNITS`, or empty."""

    bind_to: str = ""
    map_by: str = ""  # PEs go to these units in turn, or `pes_per_unit` to each
    pes_per_unit: int = 0
    cpus_per_pe: int = 1
    core_indexes: Sequence[int] = ()  # the only cores to use, in the order of the packages
    cpu_lists: Sequence[Sequence[int]] = ()  # the CPUs of each PE, in place of all other fields
    is_optional: bool = False  # no PE is bound if there are more PEs than CPUs
    may_overload: bool = False
    is_sorted: bool = False  # the PEs are numbered in the order of their CPUs

    def count_pes(self) -> int:
        """Return the number of PEs that `pes_per_unit` gives on this host."""
        return self.pes_per_unit * len(_partition_cpus(self._list_cpus(), self.map_by))

    def assign_cpus(self, n_pes: int) -> list[list[int]]:
        """Return each PE's CPUs, or an empty list if it is not bound. Raises ValueError."""
        if self.cpu_lists:
            usable = linux.get_usable_cpus()
            if missing := {cpu for cpus in self.cpu_lists for cpu in cpus}.difference(usable):
                raise ValueError(f"cannot bind to CPU {min(missing)}: the usable CPUs are {usable}")
            return [sorted(self.cpu_lists[pe % len(self.cpu_lists)]) for pe in range(n_pes)]
        if self.pes_per_unit and n_pes > self.count_pes() and not self.may_overload:
            raise ValueError(
                f"cannot place {n_pes} PEs at {self.pes_per_unit} per {self.map_by}: "
                f"this host has room for {self.count_pes()}"
            )
        if not (self.bind_to or self.core_indexes):
            return [[]] * n_pes
        cpus = self._list_cpus()
        if not self.bind_to or (self.is_optional and n_pes > len(cpus)):
            return [sorted(cpus) if self.core_indexes else []] * n_pes
        unit = self.map_by or self.bind_to
        is_flat = unit in SINGLE_CPU_UNITS and not self.pes_per_unit
        groups = [cpus] if is_flat else _partition_cpus(cpus, unit)
        assignment = [self._select_cpus(groups, pe) for pe in range(n_pes)]
        if self.bind_to not in SINGLE_CPU_UNITS:
            units = _partition_cpus(cpus, self.bind_to)
            assignment = [
                [cpu for each in units if set(each) & set(own) for cpu in each]
                for own in assignment
            ]
        assignment = [sorted(set(own)) for own in assignment]
        return sorted(assignment) if self.is_sorted else assignment

    def _select_cpus(self, groups: list[list[int]], pe: int) -> list[int]:
        turn, offset = divmod(pe, self.pes_per_unit or 1)
        lap, group_index = divmod(turn, len(groups))
        group, count = groups[group_index], self.cpus_per_pe
        start = (lap * (self.pes_per_unit or 1) + offset) * count
        if count > len(group) or (
            count > 1 and start + count > len(group) and not self.may_overload
        ):
            raise ValueError(
                f"cannot give {count} CPUs to each PE: PE {pe} of this host finds too few unused "
                f"ones among CPUs {sorted(group)}"
            )
        return [group[index % len(group)] for index in range(start, start + count)]

    def _list_cpus(self) -> list[int]:
        """Return the CPUs in the order of use: one of each core first, unless by `hwthread`."""
        cores = _partition_cpus(linux.get_usable_cpus(), "core")
        if self.core_indexes:
            if max(self.core_indexes) >= len(cores):
                raise ValueError(
                    f"cannot use core {max(self.core_indexes)}: there are {len(cores)} usable cores"
                )
            cores.sort(key=lambda core: int(_read_unit_id(core[0], "package")))
            cores = [cores[index] for index in dict.fromkeys(self.core_indexes)]
        cpus = [(thread, cpu) for core in cores for thread, cpu in enumerate(core)]
        if self.map_by != "hwthread":
            cpus.sort(key=lambda item: item[0])
        return [cpu for _, cpu in cpus]


def count_threads(assignment: list[list[int]], pe: int, core_count: int) -> int:
    """Return the share of `pe` in its CPUs or, if it is not bound, in `core_count` cores."""
    cpus = assignment[pe]
    return min(len(cpus) or core_count, core_count) // assignment.count(cpus)


def describe_binding(cpus: list[int]) -> str:
    if not cpus:
        return f"not bound (CPUs {linux.get_usable_cpus()})"
    return f"bound to CPU {cpus[0]}" if len(cpus) == 1 else f"bound to CPUs {cpus}"


def _partition_cpus(cpus: list[int], unit: str) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for cpu in cpus:
        groups.setdefault(_read_unit_id(cpu, unit), []).append(cpu)
    return list(groups.values())


def _read_unit_id(cpu: int, unit: str) -> str:
    """Return a text that is equal for the CPUs of one `unit`."""

    def read(pattern: str) -> list[str]:
        paths = sorted(glob.glob(f"{_CPU_DIRECTORY}/cpu{cpu}/{pattern}"))
        return [linux.read_kernel_file(path).decode().strip() for path in paths]

    match unit:
        case "hwthread":
            return str(cpu)
        case "core":
            return "".join(read("topology/thread_siblings_list")) or str(cpu)
        case "package":
            return "".join(read("topology/physical_package_id")) or "0"
        case "numa":
            return "".join(read("node[0-9]*/cpulist"))
    caches = dict(zip(read("cache/*/level"), read("cache/*/shared_cpu_list"), strict=True))
    if unit[1] not in caches:
        raise ValueError(f"cannot place PEs by {unit}: CPU {cpu} reports no such cache")
    return caches[unit[1]]
