"""Print and check one small scatter_reduce in each of its six modes."""

import argparse

import numpy as np

import shmem
from shmem import kernels
from shmem.kernels.demos.verification import print_line, print_success, report_case

INDEX = [[0, 1, 2, 1], [0, 1, 2, 0], [2, 2, 1, 0]]
EXPECTED: dict[str, list[list[float]]] = {
    "none": [[4, 3, 3, 11], [3, 5, 10, 3], [8, 9, 6, 3], [3, 3, 3, 3]],
    "add": [[7, 3, 3, 21], [3, 9, 13, 6], [11, 12, 11, 3], [3, 3, 3, 3]],
    "mul": [[4, 2, 2, 60], [2, 12, 10, 8], [6, 8, 24, 2], [2, 2, 2, 2]],
    "max": [[4, 3, 3, 11], [3, 5, 10, 3], [8, 9, 6, 3], [3, 3, 3, 3]],
    "min": [[0, 3, 3, 3], [3, 1, 3, 3], [3, 3, 2, 3], [3, 3, 3, 3]],
    "mean": [[7 / 3, 3, 3, 7], [3, 3, 6.5, 3], [5.5, 6, 11 / 3, 3], [3, 3, 3, 3]],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This demo has no options."""


def _make_operands(mode: str) -> tuple[np.ndarray, np.ndarray]:
    if mode == "mul":
        steps = np.arange(4, dtype=np.float32)
        return np.full((4, 4), 2, np.float32), 1 + steps + steps[:, None]
    return np.full((4, 4), 3, np.float32), np.arange(16, dtype=np.float32).reshape(4, 4)


def run_demo(args: argparse.Namespace) -> None:
    for mode, expected in EXPECTED.items():
        with report_case(mode) as checker:
            input, src = _make_operands(mode)
            result = kernels.scatter_reduce(input, 0, np.array(INDEX), src, mode)
            if shmem.my_pe() == 0:
                print_line("\n".join(" ".join(f"{value:g}" for value in row) for row in result))
            checker.check_values(mode, result.ravel(), np.array(expected, np.float32).ravel())
    print_success()
