"""Every algorithm under the simulator, and the simulator against broken algorithms."""

import random
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from collective_cases import COLLECTIVES, expected_target
from simulator import (
    CMA_COPIER,
    REDUCER,
    BadAccess,
    Communicator,
    Deadlock,
    Mismatch,
    Race,
    Simulator,
    StaleRead,
    find_syncs,
    reduce_sources,
    remove_sync,
)

from shmem.abi.executor import Opcode
from shmem.abi.layout import MAX_LAG
from shmem.abi.signature import DIRECT_PROTOCOL, PROTOCOL_MASK, PUSH_PROTOCOL
from shmem.collectives.algorithms.alltoallv import emit_alltoallv
from shmem.collectives.algorithms.context import (
    IDENTITY_BYTES,
    AlgorithmContext,
    CollectiveArguments,
    HostServices,
)
from shmem.collectives.algorithms.counts import CountField, CountTable
from shmem.job.communicator import CommLayout
from shmem.job.tuning import NEVER, Tuning
from shmem.program.builder import Instruction, ProgramBuilder
from shmem.system.settings import MAX_PES, Settings
from shmem.system.topology import CacheTopology

NO_CMA = dict.fromkeys(("one_way_cma", "rooted_cma", "alltoall_cma", "exchange_cma"), NEVER)
TUNING = Tuning(
    staging=416,
    tile=1024,
    chunk=128,
    pipelined=128,
    direct=128,
    push=512,
    broadcast_push=512,
    reduce_push=2000,
    gather_push=512,
    sliced=256,
    run_ahead_calls=MAX_LAG,
    **NO_CMA,
)
# What teams of over 16 use.
LARGE_TEAM_TUNING = replace(TUNING, tree_members=3, group_members=2, unrolled_members=2)
SIZES = [0, 8, 32, 40, 128, 136, 256, 264, 1024, 1032, 2504]
NAMES = [*COLLECTIVES, "alltoallv"]
IDENTITY = 0xEE


@dataclass
class Step:
    """One call. The sets hold ranks. Each PE fills its source, runs, checks and invalidates."""

    name: str
    comm: Communicator
    nbytes: int
    root: int = 0
    heap_sources: set = field(default_factory=set)
    heap_targets: set = field(default_factory=set)
    in_place: set = field(default_factory=set)
    folded: set = field(default_factory=set)  # with constant operands, as in a graph
    without_recv_counts: set = field(default_factory=set)
    shared_blocks: set = field(default_factory=set)  # whose alltoallv blocks all start at row 0
    declining: set = field(default_factory=set)  # that decline CMA
    seed: int = 0

    def __post_init__(self):
        size, rng = len(self.comm.members), np.random.default_rng(self.seed)
        self.sources = rng.integers(0, 256, (size, size * self.nbytes), np.uint8)
        self.counts = rng.integers(0, self.nbytes // 8 + 1, (size, size))
        self.counts[rng.random((size, size)) < 0.2] = 0

    def run(self, pe, mutate):
        if pe.number in self.comm.members:
            rank = self.comm.members.index(pe.number)
            prepare = (
                self._prepare_alltoallv if self.name == "alltoallv" else self._prepare_fixed_count
            )
            source, expected, distance, inputs, emit = prepare(pe, rank)
            source_address, target_address, regions = self._allocate_operands(
                pe, rank, source, expected, distance
            )
            inputs = [target_address, source_address, *inputs]
            plan = ProgramBuilder(0 if rank in self.folded else len(inputs))
            plan.has_virtual_addresses = rank in self.declining
            operands = plan.inputs or inputs
            signature = NAMES.index(self.name)
            shape = self.comm.shapes[rank]
            services = HostServices(CMA_COPIER, pe.number, pe.allocation_count)
            emit(AlgorithmContext(plan, shape, signature, operands[2], 0, services), *operands)
            mutate(rank, plan)
            if source.size:
                pe.write(source_address, source)
            yield from pe.run(plan, *inputs[: len(plan.inputs)])
            if expected.size:
                assert np.array_equal(pe.read(target_address, expected.size), expected), self
            for region in regions:
                region.write(pe, None)

    def _allocate_operands(self, pe, rank, source, target, distance):
        if rank in self.in_place and distance is not None and source.size and target.size:
            nbytes = max(source.size, target.size)
            region, start = pe.allocate("array", nbytes, rank in self.heap_sources)
            return start + max(distance, 0), start + max(-distance, 0), [region]
        first, source_address = pe.allocate("source", source.size, rank in self.heap_sources)
        second, target_address = pe.allocate("target", target.size, rank in self.heap_targets)
        return source_address, target_address, [first, second]

    def _prepare_fixed_count(self, pe, rank):
        collective, size = COLLECTIVES[self.name], len(self.comm.members)
        blocks = [collective.get_block_counts(size, member == self.root) for member in range(size)]
        sources = [self.sources[i, : n * self.nbytes] for i, (_, n) in enumerate(blocks)]
        expected = expected_target(self.name, sources, rank, self.root, reduce_sources, IDENTITY)
        region, identity = pe.allocate("identity", IDENTITY_BYTES, in_heap=False)
        region.write(pe, IDENTITY)

        def emit(context, target, source, nbytes):
            reducer = REDUCER * collective.is_reduction
            arguments = CollectiveArguments(
                target, source, nbytes, nbytes, self.root, reducer, identity
            )
            collective.algorithm(context, arguments)

        distance = (
            collective.get_in_place_offset(rank) * self.nbytes
            if collective.allows_in_place
            else None
        )
        return sources[rank], expected, distance, [self.nbytes], emit

    def _prepare_alltoallv(self, pe, rank):
        starts = self.counts.cumsum(axis=1) - self.counts
        starts[list(self.shared_blocks)] = 0
        ends = starts + self.counts
        bounds = zip(self.sources, starts[:, rank], ends[:, rank], strict=True)
        expected = np.concatenate([source[8 * start : 8 * end] for source, start, end in bounds])
        source = self.sources[rank, : 8 * ends[rank].max()]
        counts = {CountField.SEND_COUNTS: self.counts[rank]}
        if rank in self.shared_blocks or self.seed % 2:
            counts[CountField.SEND_DISPLS] = starts[rank]
        if rank not in self.without_recv_counts:
            counts[CountField.RECV_COUNTS] = self.counts[:, rank]
        table = CountTable("alltoallv", self.comm.members, rank, counts)
        pe.map_array(table.values)

        def emit(context, target, source, row_bytes, *rows):
            emit_alltoallv(context, CollectiveArguments(target, source, row_bytes, 0), table, *rows)

        return source, expected, None, [8, expected.size // 8, source.size // 8], emit


def simulate(simulator, steps, seed=0, mutate=lambda rank, plan: None):
    def program(pe):
        for step in steps:
            yield from step.run(pe, mutate)

    simulator.run([program(pe) for pe in simulator.pes], seed)


def create_world(n_pes, tuning=TUNING):
    simulator = Simulator(n_pes)
    return simulator, Communicator(simulator, list(range(n_pes)), tuning)


def make_random_step(rng, name, comm, nbytes):
    ranks = range(len(comm.members))

    def sample_ranks(probability):
        return {rank for rank in ranks if rng.random() < probability}

    heap_probability = rng.choice((0, 0.7, 1, 1))
    sets = [
        sample_ranks(heap_probability),
        sample_ranks(heap_probability),
        sample_ranks(0.4),
        sample_ranks(0.5),
        sample_ranks(rng.choice((0, 0.5, 1))),
        sample_ranks(0.3),
    ]
    return Step(name, comm, nbytes, rng.choice(ranks), *sets, seed=rng.getrandbits(32))


@pytest.mark.parametrize("name", NAMES)
def test_algorithm_every_size_matches_reference(name):
    for n_pes in (1, 2, 3, 5, 8):
        rng = random.Random(f"{name} {n_pes}")
        tunings = {3: replace(TUNING, run_ahead_calls=0), 5: LARGE_TEAM_TUNING}
        simulator, comm = create_world(n_pes, tunings.get(n_pes, TUNING))
        sizes = SIZES if n_pes < 5 else SIZES[:-2]
        simulate(simulator, [make_random_step(rng, name, comm, nbytes) for nbytes in sizes], n_pes)


@pytest.mark.parametrize("name", NAMES)
def test_algorithm_16_pes_with_mixed_memory_uses_each_protocol(name):
    simulator, comm = create_world(16, replace(LARGE_TEAM_TUNING, group_members=3))
    nbytes = 1032 if name in ("allreduce", "reduce_to", "broadcast") else 136
    nbytes = 48 if name == "alltoallv" else nbytes
    heaps = [set(range(16)), set(range(16)) - {11}]
    steps = [Step(name, comm, nbytes, 11, heap, heap, folded={0, 5}) for heap in heaps]
    pushes = name in ("allgather", "alltoall", "alltoallv")
    simulate(simulator, steps + [Step(name, comm, nbytes, 11, set(), heaps[0])] * pushes)
    protocols = {context & PROTOCOL_MASK for _, _, context in simulator.synchronizations}
    assert protocols == {0, DIRECT_PROTOCOL, PUSH_PROTOCOL * pushes}


CMA_TUNING = replace(TUNING, unrolled_members=3, **dict.fromkeys(NO_CMA, 16))


@pytest.mark.parametrize(
    ("name", "n_pes"),
    [(name, 2) for name in ("broadcast", "gather", "scatter", "allgather", "alltoallv")]
    + [("gather", 5), ("scatter", 3), ("alltoall", 3), ("alltoallv", 3), ("alltoallv", 5)],
)
def test_cma_failure_at_any_copy_falls_back_to_staging(name, n_pes):
    for allowed_copies in (0, 1, 3, 99):
        rng = random.Random(f"{name} {allowed_copies}")
        simulator, comm = create_world(n_pes, CMA_TUNING)
        rng.choice(simulator.pes).cma_copies_left = allowed_copies
        steps = [make_random_step(rng, name, comm, nbytes) for nbytes in SIZES[7:]]
        simulate(
            simulator, [*steps, Step(name, comm, 8000 // n_pes // 8 * 8, seed=2)], allowed_copies
        )
        assert bool(simulator.cma_counts["write"]) == (name in ("broadcast", "gather"))
        assert bool(simulator.cma_counts["read"]) == (name != "gather")


@pytest.mark.parametrize(
    ("name", "n_pes"), [("broadcast", 2), ("gather", 5), ("scatter", 3), ("alltoall", 3)]
)
def test_cma_declined_by_one_pe_stages_only_that_call(name, n_pes):
    simulator, comm = create_world(n_pes, replace(CMA_TUNING, direct=NEVER))
    for rank in range(n_pes):
        simulate(simulator, [Step(name, comm, 1032, declining={rank})], rank)
    simulator.cma_counts.clear()
    simulate(simulator, [Step(name, comm, 1032)])
    assert simulator.cma_counts


ONE_WAY_NAMES = ["broadcast", "gather", "scatter", "reduce_to", "scan"]


def run_one_way_calls(name, nbytes, count, seed, tuning=TUNING, mutate=lambda rank, plan: None):
    """Run `count` calls of `nbytes` between two that fill tile buffers. Return the largest lag."""
    n_pes = 2 if name == "reduce_to" else 3
    simulator, comm = create_world(n_pes, tuning)
    steps = [Step(name, comm, nbytes, seed=index) for index in range(count)]
    tiles = Step("allgather", comm, 512)
    simulate(simulator, [tiles, *steps, tiles], seed, mutate)
    return simulator.max_lag


def change_syncs(opcode, change):
    """Return a mutation that applies `change` to the operands of each `opcode` instruction."""

    def mutate(rank, plan):
        for index, instruction in enumerate(plan.instructions):
            if instruction.opcode == opcode:
                plan.instructions[index] = Instruction(opcode, change(*instruction.operands))

    return mutate


def add_lag(extra):
    def change(comm, lag, *operands):
        return comm, lag if lag == 0 else extra, *operands

    return change_syncs(Opcode.SYNC, change)


ignore_senders = change_syncs(Opcode.SYNC, lambda comm, lag, *rest: (comm, lag, 0, 0, *rest[2:]))


@pytest.mark.parametrize("name", ONE_WAY_NAMES)
@pytest.mark.parametrize(("nbytes", "count"), [(8, 20), (2504, 1)], ids=["run-ahead", "pipeline"])
def test_lagging_protocol_overlaps_calls_and_needs_its_flags(name, nbytes, count):
    tunings = TUNING, LARGE_TEAM_TUNING
    assert (
        max(run_one_way_calls(name, nbytes, count, seed, tunings[seed % 2]) for seed in range(4))
        > 1
    )
    # Without the receivers' flags, or without the senders'.
    for mutate in [add_lag(99)] + [ignore_senders] * (name not in ("gather", "reduce_to")):
        with pytest.raises((Race, StaleRead, Mismatch)):
            for seed in range(10):
                run_one_way_calls(name, nbytes, count, seed, mutate=mutate)


def test_tile_after_run_ahead_without_verification_raises_race():
    mutate = change_syncs(Opcode.VERIFY, lambda comm, *_: (comm, 99, 0, 0))
    with pytest.raises(Race):
        for seed in range(10):
            run_one_way_calls("broadcast", 8, 1, seed, mutate=mutate)


def test_tiny_call_with_symmetric_arrays_waits_for_all_members():
    simulator, comm = create_world(3)
    for pe in simulator.pes:
        pe.write(pe.allocation_count, np.ones(1, np.int64).view(np.uint8))
    simulate(simulator, [Step("broadcast", comm, 8)] * 3)
    assert comm.verified == [3, 3, 3]


@pytest.mark.parametrize("name", ["broadcast", "gather", "alltoall"])
def test_cma_any_sync_removed_raises(name):
    def run_mutated(mutate):
        simulator, comm = create_world(2, replace(CMA_TUNING, direct=NEVER))
        simulate(simulator, [Step(name, comm, 1032)], mutate=mutate)
        return {index for pe, index, _ in simulator.synchronizations if pe == 0}

    plans = {}
    executed = run_mutated(plans.__setitem__)
    assert len(executed) == 2
    for position in executed:
        with pytest.raises((Race, StaleRead)):
            run_mutated(make_sync_remover(find_syncs(plans[0]).index(position), {0, 1}))


def test_tree_without_a_group_count_raises():
    simulator, comm = create_world(5, LARGE_TEAM_TUNING)
    comm.get_staging(3, 1).tree_node.value = 1  # as if a member of that group had arrived
    with pytest.raises((Race, StaleRead, Deadlock)):
        simulate(simulator, [Step("allgather", comm, 8)])


@pytest.mark.parametrize("seed", range(12))
def test_call_sequence_on_overlapping_teams_matches_reference(seed):
    rng = random.Random(seed)
    simulator, world = create_world(rng.choice((3, 4, 6, 8)))
    teams = [rng.sample(world.members, rng.randint(2, 3)) for _ in range(3)]
    comms = [world, *(Communicator(simulator, members, TUNING) for members in teams)]
    steps = [
        make_random_step(rng, rng.choice(NAMES), rng.choice(comms), rng.choice(SIZES[:-1]))
        for _ in range(20)
    ]
    simulate(simulator, steps, seed)


def test_alltoallv_recv_counts_on_some_pes_keeps_sequence_numbers_equal():
    simulator, comm = create_world(3)
    steps = [Step("alltoallv", comm, 64, without_recv_counts={1}, seed=seed) for seed in range(3)]
    simulate(simulator, steps)
    assert comm.sequences == [6, 6, 6]


def test_fragment_size_min_tile_and_max_pes_fits_staging_buffer():
    tuning = Tuning.choose(Settings(tile_size=1), MAX_PES, MAX_PES, CacheTopology())
    context = AlgorithmContext(
        ProgramBuilder(), CommLayout(0, 0, (0,) * MAX_PES, range(0), range(0), tuning), 0, 0
    )
    header = 24 * MAX_PES
    assert (
        0 < context.get_fragment_size(MAX_PES - 1, header) * (MAX_PES - 1) <= tuning.tile - header
    )


def make_sync_remover(index, ranks):
    def mutate(rank, plan):
        if rank in ranks:
            remove_sync(plan, find_syncs(plan)[index])

    return mutate


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("heap", [set(), {0, 1, 2}], ids=["staged", "direct"])
def test_simulator_any_sync_removed_raises(name, heap):
    def run_mutated(mutate):
        simulator, comm = create_world(3, replace(TUNING, push=0, reduce_push=0, chunk=NEVER))
        # A larger scatter would first try the direct protocol on the root's private source.
        nbytes = 64 if name == "scatter" and not heap else 1032
        simulate(simulator, [Step(name, comm, nbytes, 1, heap, heap)], mutate=mutate)
        return simulator

    plans = {}
    executed = {
        index for pe, index, _ in run_mutated(plans.__setitem__).synchronizations if pe == 0
    }
    assert len(executed) == (2 if heap or name in ("allreduce", "reduce_to") else 1)
    for position in executed:
        with pytest.raises((Race, StaleRead)):
            run_mutated(make_sync_remover(find_syncs(plans[0]).index(position), {0, 1, 2}))


def run_algorithm(algorithm, seed=0):
    """Run `algorithm(context, address of a valid private word)` on two PEs."""
    simulator, comm = create_world(2)

    def program(pe):
        region, word = pe.allocate("word", 8, in_heap=False)
        region.write(pe, 7)
        plan = ProgramBuilder()
        algorithm(AlgorithmContext(plan, comm.shapes[pe.number], 0, 0), word)
        return pe.run(plan)

    simulator.run([program(pe) for pe in simulator.pes], seed)


def refill_too_early(context, word):
    staging = context.get_staging()
    context.plan.copy(staging(context.rank), word, 8)
    context.synchronize()
    context.plan.copy(word, staging(1 - context.rank), 8)
    context.plan.copy(staging(context.rank), word, 8)


def read_stale_staging(context, word):
    staging = context.get_staging()
    context.plan.copy(staging(context.rank), word, 8)
    for _ in range(3):
        context.synchronize()
    context.plan.copy(word, staging(1 - context.rank), 8)


def skip_sync(context, word):
    if context.rank:
        context.synchronize()


def overrun_staging(context, word):
    context.plan.copy(context.get_staging()(context.rank) + (TUNING.staging - 4), word, 8)


@pytest.mark.parametrize(
    ("algorithm", "fault"),
    [
        (refill_too_early, Race),
        (read_stale_staging, StaleRead),
        (skip_sync, Deadlock),
        (overrun_staging, BadAccess),
    ],
)
def test_simulator_faulty_algorithm_raises_under_every_schedule(algorithm, fault):
    for seed in range(10):
        with pytest.raises(fault):
            run_algorithm(algorithm, seed)


@pytest.mark.parametrize("tuning", [TUNING, LARGE_TEAM_TUNING], ids=["flat", "tree"])
@pytest.mark.parametrize("name", ["allgather", "gather"])
def test_simulator_different_calls_raise_mismatch(name, tuning):
    simulator, comm = create_world(5, tuning)

    def program(pe):
        for step in [Step(name, comm, 16 if pe.number == 3 else 8), Step("allreduce", comm, 8)]:
            yield from step.run(pe, lambda *_: None)

    with pytest.raises(Mismatch):
        simulator.run([program(pe) for pe in simulator.pes], 0)
