"""Random graphs must write the user's arrays exactly as eager calls and NumPy do."""

import os
import random
import re
import time
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from random_graphs import BUFFERS, USER_BUFFERS, Program

import shmem

GRAPHS = int(os.environ.get("RANDOM_GRAPHS", 120))
RUNS = 3
KERNEL = r"(?:add|subtract)\(count=\d+"


def get_applied_passes(graph):
    before, after = graph.explain().split("After the passes")
    lines = after.splitlines()
    kernels_before, kernels_after = (Counter(re.findall(KERNEL, text)) for text in (before, after))
    return {
        "own block": bool(kernels_after - kernels_before) or shmem.n_pes() == 1,
        "copies": after.count("copy(") < before.count("copy("),
        "tiles": "tile by tile" in after,
        "peers": "reading peers' data" in after,
        "merged": any(
            "deliver" in first and "deliver" in second for first, second in pairwise(lines)
        ),
    }


def check_program(program, teams, delays):
    my_pe = shmem.my_pe()
    job = [program.make_initial_values(pe) for pe in program.pes]
    initial = job[my_pe].copy()
    for _ in range(RUNS):
        program.apply_to_model(job)

    eager = initial.copy()
    for _ in range(RUNS):
        program.issue(eager, teams)
    assert eager[:USER_BUFFERS].tobytes() == job[my_pe][:USER_BUFFERS].tobytes(), (
        f"eager, seed {program.seed}"
    )

    heap = shmem.empty((USER_BUFFERS, program.length), program.dtype)
    # Each PE puts a buffer at another offset of the heap, or outside it.
    user_buffers = [
        heap[(index + my_pe) % USER_BUFFERS] if in_heap else np.empty_like(heap[0])
        for index, in_heap in enumerate(program.in_heap[my_pe])
    ]
    for array, values in zip(user_buffers, initial, strict=False):
        array[...] = values
    with shmem.capture() as graph:
        temporaries = [
            graph.temporary(program.length, program.dtype) for _ in range(USER_BUFFERS, BUFFERS)
        ]
        program.issue(user_buffers + temporaries, teams)
    graph.replay()
    if delays.random() < 0.2:
        time.sleep(0.001)
    graph.replay(RUNS - 1)
    is_equal = np.array(user_buffers).tobytes() == job[my_pe][:USER_BUFFERS].tobytes()
    assert is_equal, f"seed {program.seed}\n{graph.explain()}"
    applied = get_applied_passes(graph)
    graph.close()
    shmem.free(heap)
    return applied


@pytest.mark.pes(1, 2, 3, 5, timeout=60 + GRAPHS)
def test_replay_random_graphs_match_eager_calls_and_numpy():
    my_pe, n_pes = shmem.my_pe(), shmem.n_pes()
    world, subset = Program(0, n_pes).teams
    teams = {world: None}
    if my_pe in subset:
        teams[subset] = shmem.Team.from_pes(subset)
    delays = random.Random(my_pe)
    applied = Counter()
    for seed in range(1000 * n_pes, 1000 * n_pes + GRAPHS * 2 // max(n_pes, 2)):
        applied.update(check_program(Program(seed, n_pes), teams, delays))
    total = sum(shmem.allgather_object(applied), Counter())
    assert all(total[name] >= 5 for name in applied), total
