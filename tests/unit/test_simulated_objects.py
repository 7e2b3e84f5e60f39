"""The exchange of serialized objects under the simulator."""

import random

import numpy as np
import pytest
from simulator import (
    Communicator,
    Race,
    Simulator,
    StaleRead,
    find_syncs,
    pack_words,
    remove_sync,
)

from shmem.abi.frames import OVERFLOW
from shmem.abi.layout import WORD
from shmem.collectives.algorithms.context import AlgorithmContext
from shmem.collectives.algorithms.frames import emit_frame_exchange
from shmem.job.tuning import Tuning
from shmem.program.builder import ProgramBuilder

TUNING = Tuning(staging=416, tile=1024)
PACKER = 3
PATTERNS = ["allgather", "alltoall", "broadcast", "gather", "scatter"]


class Exchange:
    def __init__(self, rng, pattern, n_pes, max_bytes):
        ranks, root = range(n_pes), [rng.randrange(n_pes)]
        self.senders = root if pattern in ("broadcast", "scatter") else ranks
        self.receivers = root if pattern == "gather" else ranks
        self.is_per_peer = pattern in ("alltoall", "scatter")
        self.frames = {}
        for sender in self.senders:
            row = [rng.randbytes(rng.randint(1, max_bytes)) for _ in ranks]
            self.frames[sender] = row if self.is_per_peer else row[:1] * n_pes

    def make_body(self, sender):
        if not self.is_per_peer:
            return self.frames[sender][0]
        row = [frame * (rank != sender) for rank, frame in enumerate(self.frames[sender])]
        offsets = np.cumsum([WORD * (len(row) + 1), *map(len, row)])
        return offsets.tobytes() + b"".join(row)

    def run(self, pe, comm, has_sync):
        def pack(_, rank, header, inline_capacity, buffer, capacity, streaming_bytes):
            body = np.frombuffer(self.make_body(rank), np.uint8)
            pe.write(header, pack_words(body.size if body.size <= capacity else OVERFLOW))
            if body.size <= capacity:
                pe.write(header + WORD if body.size <= inline_capacity else buffer, body)
            yield False

        pe.functions[PACKER], plan = pack, ProgramBuilder(0)
        table = np.zeros(1 + 2 * len(comm.members), np.int64)
        context = AlgorithmContext(plan, comm.shapes[pe.number], 0, 0)
        arguments = self.senders, self.receivers, self.is_per_peer, PACKER, 0
        emit_frame_exchange(context, *arguments, pe.add_private(table))
        if not has_sync:
            remove_sync(plan, *find_syncs(plan))
        yield from pe.run(plan)
        yield False  # the other PEs may continue while this one unpickles
        senders = [sender for sender in self.senders if [sender] != list(self.receivers)]
        if any(len(self.make_body(sender)) > TUNING.tile - WORD for sender in senders):
            assert table[0] == OVERFLOW
        elif pe.number in self.receivers:
            assert table[0] == len(self.senders)
            for sender, extent in zip(self.senders, table[1:].reshape(-1, 2), strict=False):
                if sender != pe.number:
                    assert pe.read(*extent.tolist()).tobytes() == self.frames[sender][pe.number]


def simulate(n_pes, exchanges, has_sync=True):
    simulator = Simulator(n_pes)
    comm = Communicator(simulator, list(range(n_pes)), TUNING)

    def run(pe):
        for exchange in exchanges:
            yield from exchange.run(pe, comm, has_sync)

    simulator.run(map(run, simulator.pes), seed=n_pes)


@pytest.mark.parametrize("n_pes", [2, 3, 5])
def test_random_exchanges_deliver_frames_or_report_overflow(n_pes):
    rng = random.Random(n_pes)
    sizes = rng.choices([30, 200, 1300], k=100)
    simulate(n_pes, [Exchange(rng, rng.choice(PATTERNS), n_pes, size) for size in sizes])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_exchange_with_sync_removed_raises(pattern):
    with pytest.raises((Race, StaleRead)):
        simulate(3, [Exchange(random.Random(0), pattern, 3, 200)], has_sync=False)
