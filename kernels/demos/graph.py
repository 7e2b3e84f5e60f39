"""Capture add, copy and allgather as a graph, replay it, and check every replay."""

import argparse
from contextlib import nullcontext
from functools import partial

import numpy as np

import shmem
from shmem import kernels
from shmem.kernels.demos.arguments import add_job_arguments, join_job
from shmem.kernels.demos.verification import (
    ResultChecker,
    print_success,
    report_case,
    run_on_all_pes,
)
from shmem.kernels.golden import GRAPH_LENGTHS, AllgatherFiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--profile", action="store_true", help="print each step's time")


def run_demo(args: argparse.Namespace) -> None:
    dtype, loops = join_job(args)
    cases = [AllgatherFiles(args.golden, length, shmem.n_pes()) for length in GRAPH_LENGTHS]
    arrays = [run_on_all_pes(partial(files.read, shmem.my_pe(), dtype)) for files in cases]
    with shmem.profile() if args.profile else nullcontext():
        for local_input, golden in arrays:
            with report_case(local_input.size) as checker:
                _replay_and_check(local_input, golden, loops, checker)
    if args.profile:
        shmem.show_prof()
    print_success()


def record_steps(graph: shmem.Graph, a: np.ndarray, b: np.ndarray, result: np.ndarray) -> None:
    """Record the demo's five steps in a graph that is being captured."""
    c = graph.temporary(a.size, a.dtype)
    all_a = graph.temporary(result.size, a.dtype)
    all_b = graph.temporary(result.size, a.dtype)
    kernels.add(a, b, out=c)
    shmem.copy(a, c)
    shmem.allgather(all_a, a)
    shmem.allgather(all_b, b)
    kernels.add(all_a, all_b, out=result)


def _replay_and_check(
    local_input: np.ndarray, golden: np.ndarray, loops: int, checker: ResultChecker
) -> None:
    a, b = shmem.array(local_input), shmem.array(local_input)
    result = shmem.zeros(golden.size, golden.dtype)
    with shmem.capture() as graph:
        record_steps(graph, a, b, result)

    stream = shmem.Stream()
    all_a = golden
    for replay in range(loops):
        graph.replay(stream=stream)
        stream.synchronize()
        # The same steps in NumPy. For integers this is golden * (replay + 3).
        with np.errstate(all="ignore"):
            all_a = all_a + golden
            expected = all_a + golden
        checker.check_values(f"replay {replay}", result, expected)

    # Rounding can hide a wrong low bit of a float, and a NaN hides all of them.
    shmem.allgather(result, b)
    checker.check_bits("the gathered inputs", result, golden)

    graph.close()
    for array in (a, b, result):
        shmem.free(array)
