"""The two-level collectives under the simulator, with a model of MPI among the leaders."""

import random
from ctypes import sizeof
from types import SimpleNamespace

import numpy as np
import pytest
from collective_cases import COLLECTIVES, expected_target
from simulator import (
    REDUCER,
    Communicator,
    Fault,
    Flag,
    Simulator,
    find_syncs,
    reduce_sources,
    remove_sync,
)

from shmem.abi.layout import SyncHeader
from shmem.abi.mpi import Exchange, ExchangeStage
from shmem.collectives.algorithms.context import (
    IDENTITY_BYTES,
    AlgorithmContext,
    CollectiveArguments,
)
from shmem.internode import hierarchical, routed
from shmem.internode.leaders import LeaderGroup
from shmem.job.tuning import Tuning
from shmem.program.builder import ProgramBuilder

TUNING = Tuning(staging=416, tile=1024, direct=128, sliced=256)
BULK_BYTES = 6144
START_EXCHANGE = 3
IDENTITY = 0xEE
LAYOUTS = [[[0, 1], [2, 3]], [[0, 3, 4], [1], [2, 5]], [[0], [1], [2, 4], [3], [5]]]


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    monkeypatch.setattr(routed, "MIN_ROUTED_HOSTS", 2)
    monkeypatch.setattr(hierarchical, "_MAX_EXCHANGED_BYTES", 1024)
    for module in (hierarchical, routed):
        monkeypatch.setattr(module, "BULK_BYTES", BULK_BYTES)


class SimulatedGroup:
    """A LeaderGroup, whose messages are copies of the leaders' buffers."""

    locate = LeaderGroup.locate

    def __init__(self, pe, hosts, host_comms, mailboxes):
        self._pe, self.hosts, self._mailboxes, self._call_count = pe, hosts, mailboxes, 0
        self.index, self.host_rank = self.locate(pe.number)
        self.is_leader, self.host_comm = self.host_rank == 0, host_comms[self.index]
        self._buffer = np.zeros(3 * BULK_BYTES, np.uint8)  # valid, since padding is copied too
        self.blocks = SimpleNamespace(ctypes=SimpleNamespace(data=pe.add_private(self._buffer)))
        exchange = bytearray(Exchange(stage=ExchangeStage.DONE))
        self.exchange_address = pe.add_private(np.frombuffer(exchange, np.uint8))
        pe.functions[START_EXCHANGE] = self._exchange

    def _share_buffers(self):
        """Return each leader's buffer, once all have entered this call."""
        self._call_count += 1
        flag, buffers = self._mailboxes.setdefault(self._call_count, (Flag(), {}))
        buffers[self.index] = self._buffer.copy()
        flag.release(self._pe, len(buffers))
        yield from flag.acquire(self._pe, len(self.hosts))
        return [buffers[host] for host in range(len(self.hosts))]

    def _store(self, start, data):
        self._pe.write(self.blocks.ctypes.data + start, data)

    def _exchange(self, _, stride):
        for host, data in enumerate((yield from self._share_buffers())):
            distance = (host - self.index) % len(self.hosts)
            self._store(distance * stride, data[: stride - sizeof(SyncHeader)])

    def finish_exchange(self):
        raise AssertionError("a simulated exchange completes in its first call")

    def gather(self, root_host, stride):
        for host, data in enumerate((yield from self._share_buffers())):
            if root_host == self.index:
                self._store(host * stride, data[host * stride :][:stride])

    def allgather(self, stride):
        return self.gather(self.index, stride)

    def scatter(self, root_host, stride):
        data = (yield from self._share_buffers())[root_host]
        self._store(self.index * stride, data[self.index * stride :][:stride])

    def broadcast(self, nbytes, root_host):
        self._store(0, (yield from self._share_buffers())[root_host][:nbytes])

    def alltoall(self, stride):
        for host, data in enumerate((yield from self._share_buffers()), len(self.hosts)):
            self._store(host * stride, data[self.index * stride :][:stride])

    def transpose_rows(self, host_size, nbytes):
        slot_count = len(self.hosts) * host_size
        buffers = yield from self._share_buffers()
        data = np.concatenate([each[: host_size * slot_count * nbytes] for each in buffers])
        columns = data.reshape(slot_count, slot_count, nbytes).swapaxes(0, 1)
        self._store(0, columns[self.index * host_size :][:host_size].ravel())


def run_call(pe, group, name, nbytes, root, mutate):
    collective, rank, size = COLLECTIVES[name], pe.number, pe.simulator.n_pes
    values = np.random.default_rng(nbytes).integers(0, 256, (size, size * nbytes), np.uint8)
    sources = [
        row[: nbytes * collective.get_block_counts(size, member == root)[1]]
        for member, row in enumerate(values)
    ]

    def reduce_by_host(sources):
        return reduce_sources([reduce_sources([sources[i] for i in host]) for host in group.hosts])

    reduce = reduce_by_host if name in ("allreduce", "reduce_to") else reduce_sources
    expected = expected_target(name, sources, rank, root, reduce, IDENTITY)
    _, target = pe.allocate("target", expected.size, in_heap=False)
    identity = pe.add_private(np.full(IDENTITY_BYTES, IDENTITY, np.uint8))
    plan, reducer = ProgramBuilder(1), REDUCER * collective.is_reduction
    (length,) = plan.inputs
    arguments = CollectiveArguments(
        target, pe.add_private(sources[rank]), length, length, root, reducer, identity
    )

    def make_host_context():
        return AlgorithmContext(plan, group.host_comm.shapes[group.host_rank], 0, length)

    context = AlgorithmContext(plan, group.comm.shapes[rank], 0, length)
    call = routed.RoutedCall(context, arguments, group, make_host_context, START_EXCHANGE)
    routed.find_algorithm(collective.name, group, is_associative=True)(call)
    mutate(rank, plan)
    yield from pe.run(plan, nbytes)
    if expected.size:
        assert np.array_equal(pe.read(target, expected.size), expected), (name, nbytes, root)


def simulate(hosts, calls, mutate=lambda rank, plan: None):
    simulator, mailboxes = Simulator(sum(map(len, hosts))), {}
    comm = Communicator(simulator, list(range(simulator.n_pes)), TUNING)
    host_comms = [Communicator(simulator, each, TUNING) if each[1:] else None for each in hosts]

    def run(pe):
        group = SimulatedGroup(pe, hosts, host_comms, mailboxes)
        group.comm = comm
        for call in calls:
            yield from run_call(pe, group, *call, mutate)

    simulator.run(map(run, simulator.pes), seed=len(calls))
    return simulator


@pytest.mark.parametrize("hosts", LAYOUTS, ids=["2 hosts", "3 hosts", "5 hosts"])
def test_two_level_collectives_match_reference(hosts):
    rng, size = random.Random(0), sum(map(len, hosts))
    calls = [(name, n, rng.randrange(size)) for name in COLLECTIVES for n in (0, 8, 200, 3104)]
    rng.shuffle(calls)
    simulate(hosts, calls)


@pytest.mark.parametrize("name", ["allgather", "allreduce", "alltoall", "gather", "scatter"])
def test_two_level_collective_with_any_sync_removed_raises(name):
    hosts, calls, plans = LAYOUTS[0], [(name, 8, 1)], {}
    synchronizations = simulate(hosts, calls, plans.__setitem__).synchronizations
    # The barrier that opens a routed call orders no data: it precedes the check of signatures.
    executed = [index for pe, index, _ in synchronizations if pe == 0][-2:]
    assert len(executed) == 2 and set(executed) <= set(find_syncs(plans[0]))
    for index in executed:
        with pytest.raises(Fault):
            simulate(hosts, calls, lambda rank, plan, index=index: rank or remove_sync(plan, index))
