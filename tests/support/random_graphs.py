"""Random programs for a whole job. All PEs generate the same one, and can model it in NumPy."""

import random
from typing import NamedTuple

import numpy as np

import shmem
from shmem import kernels

USER_BUFFERS = 4  # the other buffers are temporaries
BUFFERS = 8
# The block counts of the target and the source: "n" stands for one per PE.
COLLECTIVES = {
    "allgather": ("n", 1),
    "gather": ("n", 1),
    "alltoall": ("n", "n"),
    "scatter": (1, "n"),
    "reduce_scatter": (1, "n"),
    "allreduce": (1, 1),
    "reduce_to": (1, 1),
    "broadcast": (1, 1),
    "scan": (1, 1),
}
ROOTED = ("gather", "scatter", "reduce_to", "broadcast")


class View(NamedTuple):
    buffer: int
    start: int
    count: int
    step: int = 1

    def of(self, buffers):
        span = buffers[self.buffer][self.start : self.start + self.count * abs(self.step)]
        return span[:: self.step]


class Local(NamedTuple):
    pe: int
    name: str
    out: View
    inputs: list


class Collective(NamedTuple):
    name: str
    members: tuple
    root: int
    targets: list  # by rank
    sources: list


def reverse(array):
    array[...] = array[::-1].copy()


class Program:
    def __init__(self, seed, n_pes):
        self.random = rng = random.Random(seed)
        self.n_pes = n_pes
        self.seed = seed
        self.dtype = rng.choice(["int32", "float32"])
        # Sizes on both sides of the small limit and of a tile, oversubscribed or not.
        self.units = rng.choice([[3], [4500], [4500], [2, 4500], [300, 1100]])
        self.length = (2 * n_pes + 1) * max(self.units)
        heap_probability = rng.choice([0, 0.6, 1, 1])
        self.in_heap = [
            [rng.random() < heap_probability for _ in range(USER_BUFFERS)] for _ in range(n_pes)
        ]
        self.irregularity = rng.choice([0, 0, 0.1, 0.3])
        data_movers = ["allgather", "allgather", "alltoall", "broadcast", "scatter", "gather"]
        self.names = rng.choice([data_movers, [*COLLECTIVES, "allreduce", "barrier"]])
        self.first_result = rng.choice(
            [0, USER_BUFFERS - 1]
        )  # most results go to this or a later buffer
        self.teams = [tuple(range(n_pes)), tuple(range(n_pes - 1, -1, -2))]
        self._is_initialized = [
            [np.full(self.length, b < USER_BUFFERS) for b in range(BUFFERS)] for _ in self.pes
        ]
        self._recent = [[] for _ in self.pes]
        self.steps = []
        for _ in range(rng.randrange(2, 9)):
            add = rng.choice([self._add_locals, self._add_collective] * 3 + [self._add_expression])
            for _ in range(rng.randrange(1, 4)):
                add()
            if rng.random() < 0.4:
                self._add_locals(to_user=True)
        for _ in range(2):
            self._add_locals(to_user=True)

    @property
    def pes(self):
        return range(self.n_pes)

    def _pick_view(self, rng, buffer, count):
        step = rng.choice([-1, 2]) if rng.random() < self.irregularity else 1
        max_start = self.length - count * abs(step)
        alignment = 1 if rng.random() < self.irregularity else rng.choice(self.units)
        return View(
            buffer,
            rng.choice([0, rng.randrange(max_start + 1) // alignment * alignment]),
            count,
            step,
        )

    def _pick_source(self, rng, pe, count, fresh=0.3):
        """Return a view, usually of a recent result, since the passes rewrite such dependencies."""
        recent = [view for view in self._recent[pe][-3:] if view.count >= count and view.step == 1]
        if recent and rng.random() > fresh:
            view = rng.choice(recent)
            skip = rng.choice([0, view.count - count, rng.randrange(view.count - count + 1)])
            return View(view.buffer, view.start + skip, count)
        while True:
            view = self._pick_view(rng, rng.randrange(BUFFERS), count)
            if view.of(self._is_initialized[pe]).all():
                return view

    def _pick_target(self, rng, pe, count, source, to_user=False):
        buffer = (
            rng.randrange(USER_BUFFERS) if to_user else rng.randrange(self.first_result, BUFFERS)
        )
        view = self._pick_view(rng, buffer, count)
        if source.count == count and rng.random() < 0.15:
            view = source
        view.of(self._is_initialized[pe])[...] = True
        self._recent[pe].append(view)
        return view

    def _make_rngs(self, pes):
        """Return a generator for each PE. With probability 0.5 all have the same seed."""
        seed, differ = self.random.random(), self.random.random() < 0.5
        return [random.Random(seed + differ * pe) for pe in pes]

    def _add_locals(self, to_user=False):
        for pe, rng in zip(self.pes, self._make_rngs(self.pes), strict=True):
            names = ["copy"] * 6 + ["add", "subtract", "maximum"] * 3 + ["scale", "reverse", None]
            if not (name := rng.choice(names)):
                continue
            count = rng.choice(self.units) * rng.choice([1, self.n_pes])
            if self._recent[pe] and rng.random() < 0.8:
                count = self._recent[pe][-1].count
            arity = 1 if name in ("copy", "scale", "reverse") else 2
            inputs = [self._pick_source(rng, pe, count) for _ in range(arity)]
            out = inputs[0]
            if name != "reverse":
                out = self._pick_target(rng, pe, count, inputs[0], to_user)
            self.steps.append(Local(pe, name, out, inputs))

    def _add_collective(self):
        name = self.random.choice(self.names)
        members = self.teams[self.random.random() < 0.15]
        root, unit = self.random.randrange(len(members)), self.random.choice(self.units)
        targets, sources = [], []
        if name != "barrier":
            target_count, source_count = (
                unit * (len(members) if n == "n" else 1) for n in COLLECTIVES[name]
            )
            for pe, rng in zip(members, self._make_rngs(members), strict=True):
                sources.append(self._pick_source(rng, pe, source_count, fresh=0.7))
                receives = name not in ("gather", "reduce_to") or pe == members[root]
                targets.append(
                    self._pick_target(rng, pe, target_count, sources[-1]) if receives else None
                )
        self.steps.append(Collective(name, members, root, targets, sources))

    def _add_expression(self):
        """Add allgathers into temporaries, and kernels that read those temporaries whole."""
        unit, n_gathers = self.random.choice(self.units), self.random.randrange(1, 3)
        rngs, gathered = self._make_rngs(self.pes), [[] for _ in self.pes]

        def pick_temporary(rng, pe):
            view = self._pick_view(rng, rng.randrange(USER_BUFFERS, BUFFERS), unit * self.n_pes)
            view.of(self._is_initialized[pe])[...] = True
            gathered[pe].append(view)
            return view

        for _ in range(n_gathers):
            sources = [self._pick_source(rng, pe, unit, fresh=0.8) for pe, rng in enumerate(rngs)]
            targets = [pick_temporary(rng, pe) for pe, rng in enumerate(rngs)]
            self.steps.append(Collective("allgather", self.teams[0], 0, targets, sources))
        for is_last in [False] * self.random.randrange(2) + [True]:
            for pe, rng in enumerate(rngs):
                inputs = [gathered[pe][-1], rng.choice(gathered[pe])]
                count, name = inputs[0].count, rng.choice(["add", "subtract"])
                out = (
                    self._pick_target(rng, pe, count, inputs[0])
                    if is_last
                    else pick_temporary(rng, pe)
                )
                self.steps.append(Local(pe, name, out, inputs))

    def make_initial_values(self, pe):
        values = np.random.default_rng([self.seed, pe]).uniform(-1000, 1000, (BUFFERS, self.length))
        return values.astype(self.dtype)

    def issue(self, buffers, teams):
        """Issue this PE's calls."""
        my_pe = shmem.my_pe()
        for step in self.steps:
            if isinstance(step, Local) and step.pe == my_pe:
                out, inputs = step.out.of(buffers), [view.of(buffers) for view in step.inputs]
                if step.name == "copy":
                    shmem.copy(out, *inputs)
                elif step.name == "reverse":
                    shmem.host_call(reverse, out)
                else:
                    getattr(kernels, step.name)(*inputs, *[-2] * (step.name == "scale"), out=out)
            elif isinstance(step, Collective) and my_pe in step.members:
                rank = step.members.index(my_pe)
                views = [*step.targets[rank : rank + 1], *step.sources[rank : rank + 1]]
                arrays = [view and view.of(buffers) for view in views]
                root = [step.root] * (step.name in ROOTED)
                getattr(shmem, step.name)(*arrays, *root, team=teams[step.members])

    def apply_to_model(self, job):
        """Apply the program to `job`, which holds the buffers of every PE."""
        functions = {"copy": np.copy, "reverse": np.flip, "scale": lambda x: x * -2}
        for step in self.steps:
            if isinstance(step, Local):
                function = functions.get(step.name) or getattr(np, step.name)
                inputs = [view.of(job[step.pe]).copy() for view in step.inputs]
                step.out.of(job[step.pe])[...] = function(*inputs)
            elif step.name != "barrier":
                views = zip(step.members, step.sources, strict=True)
                sources = np.array([view.of(job[pe]) for pe, view in views])
                for rank, (pe, view) in enumerate(zip(step.members, step.targets, strict=True)):
                    if view:
                        view.of(job[pe])[...] = _compute_result(step.name, sources, rank, step.root)


def _compute_result(name, sources, rank, root):
    if COLLECTIVES[name][1] == "n":
        sources = np.split(sources, len(sources), axis=1)[rank]
    if COLLECTIVES[name][0] == "n":
        return sources.reshape(-1)
    if name in ("broadcast", "scatter"):
        return sources[root]
    return np.cumsum(sources, axis=0, dtype=sources.dtype)[rank if name == "scan" else -1]
