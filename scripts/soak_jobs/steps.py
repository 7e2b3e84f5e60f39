"""The steps of a soak job, named as in its output. Each checks its result against NumPy."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import shmem

# On both sides of each crossover between algorithms.
SIZES = (0, 1, 7, 300, 1100, 5000, 40_000, 70_000)
DTYPES = ("int64", "float32")


class WrongResultError(Exception):
    pass


class Step:
    """A step's parameters. `shared_rng` has one seed on all PEs; `local_rng` does not."""

    def __init__(self, seed: int) -> None:
        self.pe, self.n_pes = shmem.my_pe(), shmem.n_pes()
        self.pes = range(self.n_pes)
        self.left, self.right = (self.pe - 1) % self.n_pes, (self.pe + 1) % self.n_pes
        self.shared_rng, self.local_rng = (random.Random(seed), random.Random(f"{seed} {self.pe}"))
        self.size, self.dtype = self.shared_rng.choice(SIZES), self.shared_rng.choice(DTYPES)
        self.offset = self.shared_rng.randrange(1000)
        self.allocations: list[np.ndarray] = []

    def make_input(self, pe: int, blocks: int = 1) -> np.ndarray:
        """Return the input of `pe`: integers that are small enough for exact sums."""
        values = np.arange(self.size * blocks) * (pe + 1) % 8191 + self.offset + pe
        return values.astype(self.dtype)

    def stack_inputs(self, blocks: int = 1) -> np.ndarray:
        return np.stack([self.make_input(pe, blocks) for pe in self.pes])

    def copy_to_heap(self, values: np.ndarray) -> np.ndarray:
        self.allocations.append(shmem.array(values))
        return self.allocations[-1]

    def copy_any(self, values: np.ndarray) -> np.ndarray:
        """Return a heap, private or strided copy of `values`. The kind may differ between PEs."""
        choices = (self.copy_to_heap(values), values.copy(), np.repeat(values, 2)[::2])
        return choices[0] if self.shared_rng.random() < 0.4 else self.local_rng.choice(choices)

    def make_poison(self, blocks: int = 1) -> np.ndarray:
        return np.full(self.size * blocks, -1, self.dtype)

    def make_operands(self, targets: int = 1, sources: int = 1) -> tuple[np.ndarray, np.ndarray]:
        target = self.copy_any(self.make_poison(targets))
        return target, self.copy_any(self.make_input(self.pe, sources))

    def free(self) -> None:
        for array in self.allocations:
            shmem.free(array)


def assert_equal(actual: object, expected: object) -> None:
    if not np.array_equal(np.ravel(actual), np.ravel(expected)):
        raise WrongResultError(f"got {actual!r}, not {expected!r}")


def allreduce(step: Step) -> None:
    target, source = step.make_operands()
    for iteration in range(step.shared_rng.choice((1, 30 if step.size < 2000 else 3))):
        shmem.allreduce(target, source)
        source += 1
        assert_equal(target, step.stack_inputs().sum(0) + iteration * step.n_pes)


def allgather(step: Step) -> None:
    target, source = step.make_operands(targets=step.n_pes)
    shmem.allgather(target, source)
    source[:] = -2
    assert_equal(target, step.stack_inputs())


def reduce_scatter(step: Step) -> None:
    target, source = step.make_operands(sources=step.n_pes)
    shmem.reduce_scatter(target, source)
    assert_equal(target, np.split(step.stack_inputs(step.n_pes).sum(0), step.n_pes)[step.pe])


def alltoall(step: Step) -> None:
    target, source = step.make_operands(step.n_pes, step.n_pes)
    shmem.alltoall(target, source)
    assert_equal(target, np.split(step.stack_inputs(step.n_pes), step.n_pes, axis=1)[step.pe])


def alltoallv(step: Step) -> None:
    counts = [[step.shared_rng.randint(0, step.size) for _ in step.pes] for _ in step.pes]
    target, source = step.make_operands(step.n_pes, step.n_pes)
    assert_equal(shmem.alltoallv(target, source, counts[step.pe]), [row[step.pe] for row in counts])
    parts = [np.split(step.make_input(pe, step.n_pes), np.cumsum(counts[pe])) for pe in step.pes]
    expected = np.concatenate([part[step.pe] for part in parts])
    assert_equal(target[: len(expected)], expected)


def rooted(step: Step) -> None:
    root = step.shared_rng.randrange(step.n_pes)
    (target, source), gathered = step.make_operands(), step.make_poison(step.n_pes)
    shmem.broadcast(target, source, root)
    assert_equal(target, step.make_input(root))
    shmem.gather(gathered, source, root)
    shmem.scatter(target, gathered, root)
    assert_equal(target, source)
    shmem.scan(target, source)
    assert_equal(target, step.stack_inputs()[: step.pe + 1].sum(0))


def objects(step: Step) -> None:
    assert_equal(shmem.allgather_object(step.make_input(step.pe)), step.stack_inputs())


def teams_in_threads(step: Step) -> None:
    def run_allreduce(team: shmem.Team, members: list[int]) -> None:
        if team:
            with team:
                values = step.make_input(step.pe)
                shmem.allreduce(values, values, team=team)
                assert_equal(values, step.stack_inputs()[members].sum(0))

    groups = [
        step.shared_rng.sample(step.pes, step.shared_rng.randint(1, step.n_pes)) for _ in range(2)
    ]
    teams = [shmem.Team.from_pes(members) for members in groups]
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_allreduce, teams, groups))


def streams(step: Step) -> None:
    (total, source), gathered = step.make_operands(), step.make_poison(step.n_pes)
    with shmem.Stream() as first, shmem.Stream() as second:
        shmem.allreduce(total, source, stream=first)
        second.wait_stream(first)
        shmem.allgather(gathered, total, stream=second)
        shmem.barrier_all()
    assert_equal(gathered, np.tile(step.stack_inputs().sum(0), step.n_pes))


def graph(step: Step) -> None:
    target, source = step.make_operands()
    with shmem.capture(optimize=step.shared_rng.random() < 0.8) as captured:
        doubled = captured.temporary(step.size, step.dtype)
        shmem.kernels.add(source, source, out=doubled)
        shmem.allreduce(target, doubled)
    with captured, shmem.Stream() as stream:
        for iteration in range(3):
            captured.replay(stream=step.local_rng.choice((None, stream)))
            stream.synchronize()
            assert_equal(target, 2 * (step.stack_inputs().sum(0) + iteration * step.n_pes))
            source += 1


def queue(step: Step) -> None:
    target, source = step.make_operands(3, 3)
    with shmem.CommQueue() as prepared:
        handle = prepared.allreduce(target, source, step.size, repeat=3)
        for iteration, expected in enumerate(np.split(step.stack_inputs(3).sum(0), 3)):
            handle.commit()
            handle.wait()
            assert_equal(np.split(target, 3)[iteration], expected)


def put_and_get(step: Step) -> None:
    target, signal = map(step.copy_to_heap, (step.make_poison(), np.zeros(1, np.uint64)))
    shmem.put_signal(target, step.make_input(step.pe), step.right, signal, 1, shmem.SIGNAL_SET)
    shmem.signal_wait_until(signal, shmem.CMP_EQ, 1)
    assert_equal(target, step.make_input(step.left))
    shmem.barrier_all()
    shmem.get(fetched := step.make_poison(), target, step.right)
    assert_equal(fetched, step.make_input(step.pe))


def atomics_and_locks(step: Step) -> None:
    lock, atomic, guarded = (step.copy_to_heap(np.zeros(1, np.int64)) for _ in range(3))
    for _ in range(10):
        shmem.atomic_add(atomic, 1, 0)
        shmem.set_lock(lock)
        shmem.ptr(guarded, 0)[0] += 1
        shmem.clear_lock(lock)
    shmem.barrier_all()
    assert_equal([shmem.ptr(atomic, 0), shmem.ptr(guarded, 0)], [10 * step.n_pes] * 2)


def messages(step: Step) -> None:
    target, source = step.make_operands()
    request = shmem.isend(source, step.right)
    shmem.recv(target, step.left)
    request.wait()
    assert_equal(target, step.make_input(step.left))


STEP_TYPES: tuple[Callable[[Step], None], ...] = (
    *(allreduce, allgather, reduce_scatter, alltoall, alltoallv, rooted, objects),
    *(teams_in_threads, streams, graph, queue, put_and_get, atomics_and_locks, messages),
)
