"""Prepare, commit and wait for each collective that a CommQueue offers."""

import argparse

import numpy as np

import shmem
from shmem.kernels.demos.verification import ResultChecker, print_success, report_case

COLLECTIVES = "allgather", "allreduce", "reduce_scatter", "alltoall", "alltoallv"
COUNT = 100
COUNTS_TO_PE_0 = (3, 2, 1, 3)  # from PEs 0 to 3, repeated cyclically for more PEs
COUNT_TO_OTHERS = 3


def _make_inputs(*shape: int) -> np.ndarray:
    """Return the inputs of all PEs, the same on each. No value is 0, the targets' initial value."""
    return np.random.default_rng(shape).integers(1, 128, shape, dtype=np.int8)


def _make_case(name: str, repeat: int) -> tuple[np.ndarray, np.ndarray, list[object]]:
    """Return this PE's input, its expected output, and the call's arguments after those two."""
    pe, n_pes = shmem.my_pe(), shmem.n_pes()
    if name == "alltoallv":
        counts = np.full((n_pes, n_pes), COUNT_TO_OTHERS)  # indexed by sender, then receiver
        counts[:, 0] = np.resize(COUNTS_TO_PE_0, n_pes)
        padded = _make_inputs(n_pes, n_pes, counts.max() * repeat)
        used = np.arange(padded.shape[2]) < counts[:, :, np.newaxis] * repeat
        arguments = [counts[pe].tolist(), counts[:, pe].tolist()]
        return padded[pe][used[pe]], padded[:, pe][used[:, pe]], arguments
    # With the default stride, all rounds together equal one eager collective on `COUNT * repeat`.
    block_count = n_pes if name in ("reduce_scatter", "alltoall") else 1
    inputs = _make_inputs(n_pes, block_count, COUNT * repeat)
    received = inputs[:, pe % block_count]
    is_reduction = name in ("allreduce", "reduce_scatter")
    return inputs[pe], received.sum(axis=0, dtype=np.int8) if is_reduction else received, [COUNT]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The reference case has 4 PEs: shmemrun -n 4 shmem-demo prepared"


def run_demo(args: argparse.Namespace) -> None:
    for name in COLLECTIVES:
        for repeat, commit_at_prepare in ((1, False), (3, True)):
            with report_case(f"{name} repeat {repeat}") as checker:
                _prepare_and_check(name, repeat, commit_at_prepare, checker)
    print_success()


def _prepare_and_check(
    name: str, repeat: int, commit_at_prepare: bool, checker: ResultChecker
) -> None:
    source, expected, arguments = _make_case(name, repeat)
    target = np.zeros(expected.size, np.int8)
    with shmem.CommQueue(shmem.TEAM_WORLD) as queue:
        prepare = getattr(queue, name)
        handle = prepare(
            target, source.ravel(), *arguments, repeat=repeat, commit=commit_at_prepare
        )
        if handle.id != 0:
            checker.fail(f"the first handle of a queue has id {handle.id}, expected 0")
        for _ in range(repeat):
            if not commit_at_prepare:
                handle.commit()
            handle.wait()
        checker.check_bits(name, target, expected.ravel())
