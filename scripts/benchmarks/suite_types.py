"""The types of suite. Each lists its measurements, and makes a report from their results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from shmem.bench.library import MEMORY_KINDS
from shmem.bench.operations import OPERATIONS
from shmem.bench.timing import REWRITE_BYTES

from .libraries import CPUS, LIBRARIES, MPI_LIBRARIES
from .measurement import MPI4PY, READ, ROTATE, SHMEM, Measurement, Results
from .targets import CaseResult, Pair, Target, TargetStatus, evaluate_pairs

SIZELESS_OPERATIONS = ("barrier", "lock")
ROOTED_OPERATIONS = [name for name, operation in OPERATIONS.items() if operation.rooted]
ROTATING_WORKLOADS = ("collective", "graph", "mpi4py")


@dataclass(frozen=True)
class Selection:
    """The command line's filters: `sizes` and `pes` replace a suite's, the others narrow it."""

    operations: Sequence[str] | None = None
    sizes: Sequence[int] | None = None
    pes: Sequence[int] | None = None
    peers: Sequence[str] | None = None
    core_count: int = len(CPUS)

    def select_operations(self, available: Iterable[str]) -> list[str]:
        """Return the `available` operations that are selected by full name or by a component."""
        selected = set(self.operations or available)
        return [name for name in available if selected & {name, *name.split("/")}]

    def select_peers(self, available: Sequence[str], pes: int) -> list[str]:
        return [name for name in available if self.has_peer(name) and LIBRARIES[name].can_run(pes)]

    def has_peer(self, name: str) -> bool:
        return self.peers is None or name in self.peers


@dataclass(frozen=True)
class Report:
    name: str
    title: str
    statuses: list[TargetStatus]
    cases: list[CaseResult] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)


@dataclass(frozen=True)
class GridSuite:
    """Calls timed by the shared loop, for each operation, size and PE count."""

    name: str
    title: str
    operations: Sequence[str]
    sizes: Sequence[int]
    pes: Sequence[int]
    targets: Sequence[Target]
    workload: str = "collective"
    peer_workload: str | None = None  # defaults to `workload`
    peers: Sequence[str] = MPI_LIBRARIES
    memories: Sequence[str] = MEMORY_KINDS
    has_bound: bool = False
    size_overrides: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by operation
    has_target: bool = True  # whether a call writes an array that the program would then read
    mode: str = ""
    needs_cores: bool = False  # one core per PE; the targets then hold for each PE count

    def list_measurements(self, selection: Selection) -> list[Measurement]:
        return [
            m._replace(variant=variant)
            for case in self._generate_cases(selection)
            for variant in dict.fromkeys(["", self._get_variant(case[0])])
            for m in case
        ]

    def make_report(self, selection: Selection, results: Results) -> Report:
        cases = []
        for case in self._generate_cases(selection):
            result = self._make_result(case, "", results)
            if result and (variant := self._get_variant(case[0])):
                plain, result = result, self._make_result(case, variant, results)
                result = result and replace(result, plain=plain)
            cases += [result] if result else []
        if not self.needs_cores:
            return Report(self.name, self.title, self._evaluate_targets(cases), cases)
        statuses = []
        for pes in selection.pes or self.pes:
            if pes > selection.core_count:
                statuses.append(TargetStatus(f"{pes} PEs", f"needs {pes} cores", None))
            for status in self._evaluate_targets([case for case in cases if case.pes == pes]):
                statuses.append(status._replace(target=f"{pes} PEs, {status.target}"))
        return Report(self.name, self.title, statuses, cases)

    def _evaluate_targets(self, cases: list[CaseResult]) -> list[TargetStatus]:
        plain_cases = [case.plain or case for case in cases]
        return [
            target(cases)._replace(plain=target(plain_cases).measured * (plain_cases != cases))
            for target in self.targets
            if cases
        ]

    def _get_variant(self, measurement: Measurement) -> str:
        """Return the variant of the timing loop on which the targets are judged."""
        if measurement.size >= REWRITE_BYTES:
            return READ if self.has_target and not measurement.name.endswith("_object") else ""
        rotates = self.workload in ROTATING_WORKLOADS and measurement.operation in ROOTED_OPERATIONS
        return ROTATE if rotates else ""

    def _make_result(
        self, case: list[Measurement], variant: str, results: Results
    ) -> CaseResult | None:
        values = {m: results[key] for m in case if (key := m._replace(variant=variant)) in results}
        shmem_times = {m.memory: values[m] for m in values if m[:2] == (SHMEM, self.workload)}
        peer_times = {m.library: values[m] for m in values if m.library != SHMEM}
        lower_bound = min((values[m] for m in values if m.workload == "floor"), default=None)
        if not peer_times or len(shmem_times) < len(self.memories):
            return None
        first = case[0]
        return CaseResult(
            first.operation, first.size, first.pes, shmem_times, peer_times, lower_bound
        )

    def _generate_cases(self, selection: Selection) -> Iterator[list[Measurement]]:
        operations = selection.select_operations(self.operations)
        for pes, operation in product(selection.pes or self.pes, operations):
            peers = selection.select_peers(
                self.peers, min(pes, len(CPUS)) if self.needs_cores else pes
            )
            if not peers or (self.needs_cores and pes > selection.core_count):
                continue
            sizes = self.size_overrides.get(operation, self.sizes)
            is_sizeless = operation in SIZELESS_OPERATIONS or not sizes
            for size in [0] if is_sizeless else selection.sizes or sizes:
                call = (pes, operation, size)
                first = Measurement(SHMEM, self.workload, *call, mode=self.mode)
                case = [first._replace(memory=memory) for memory in self.memories]
                workload = self.peer_workload or self.workload
                mode = "" if self.mode == MPI4PY else self.mode
                case += [Measurement(peer, workload, *call, mode=mode) for peer in peers]
                if self.has_bound and size >= REWRITE_BYTES:
                    # Both memory kinds, since only private memory may get huge pages.
                    lower_bound = Measurement(SHMEM, "floor", pes, case[0].name, size)
                    case += [lower_bound._replace(memory=memory) for memory in MEMORY_KINDS]
                yield case


@dataclass(frozen=True)
class LimitSuite:
    """One metric of a whole job. With a `peer`, `limit` is a fraction of that peer's value."""

    name: str
    title: str
    metric: str
    pes: int
    unit: str
    limit: float
    peer: str | None = None
    quantity: str = ""  # of a metric that has several
    operations = ()

    def list_measurements(self, selection: Selection) -> list[Measurement]:
        if selection.operations or selection.sizes:
            return []
        if self.peer and not selection.has_peer(self.peer):
            return []
        return [
            Measurement(library, self.metric, pes, self.quantity and f"/{self.quantity}")
            for pes in selection.pes or [self.pes]
            for library in filter(None, (SHMEM, self.peer))
        ]

    def make_report(self, selection: Selection, results: Results) -> Report:
        measurements = self.list_measurements(selection)
        if any(m not in results for m in measurements):
            return Report(self.name, self.title, [])
        statuses = []
        for m in (m for m in measurements if m.library == SHMEM):
            limit, target = self.limit, f"at most {self.limit:.3g} {self.unit}"
            measured = f"{results[m]:.2f} {self.unit}"
            if self.peer:
                peer_value = results[m._replace(library=self.peer)]
                limit *= peer_value
                target = f"{1 / self.limit:g}x against {LIBRARIES[self.peer].title}"
                measured = f"{peer_value / results[m]:.2f}x; {measured} against {peer_value:.2f}"
            statuses.append(TargetStatus(f"{m.pes} PEs: {target}", measured, results[m] <= limit))
        return Report(self.name, self.title, statuses)


@dataclass(frozen=True)
class PairSuite:
    """Pairs of shmem's own results, whose ratio must be within `bounds`.

    The second measurement is the first at `scale` times the size, from `second_workload`.
    """

    name: str
    title: str
    baselines: Sequence[Measurement]
    second_workload: str
    scale: int
    bounds: tuple[float, float]
    columns: tuple[str, str]

    @property
    def operations(self) -> list[str]:
        return [first.operation for first in self.baselines]

    def list_measurements(self, selection: Selection) -> list[Measurement]:
        return [item for pair in self._list_pairs(selection) for item in pair]

    def make_report(self, selection: Selection, results: Results) -> Report:
        pairs = [
            Pair(first, dict(zip(self.columns, (results[first], results[second]), strict=True)))
            for first, second in self._list_pairs(selection)
            if first in results and second in results
        ]
        statuses = [evaluate_pairs(*self.bounds, pairs)] if pairs else []
        return Report(self.name, self.title, statuses, pairs=pairs)

    def _list_pairs(self, selection: Selection) -> list[tuple[Measurement, Measurement]]:
        operations = [] if selection.peers else selection.select_operations(self.operations)
        baselines = dict.fromkeys(
            first._replace(pes=pes, size=size)
            for first in self.baselines
            if first.operation in operations
            for pes, size in product(selection.pes or [first.pes], selection.sizes or [first.size])
        )
        return [
            (first, first._replace(workload=self.second_workload, size=first.size * self.scale))
            for first in baselines
        ]


type Suite = GridSuite | LimitSuite | PairSuite


def make_full_report(suite: Suite, selection: Selection, results: Results) -> Report:
    """Return the report of `suite`, with a missed target if `results` lacks a measurement."""
    report = suite.make_report(selection, results)
    if failed := [item for item in suite.list_measurements(selection) if item not in results]:
        measured = f"{len(failed)}; first {failed[0]}"
        report.statuses.append(TargetStatus("no failure", measured, False))
    return report
