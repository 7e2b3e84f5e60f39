"""Result comparison for the demos, with the same pass or fail outcome on all PEs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

import shmem
from shmem.kernels.golden import GoldenFileError


class DemoError(Exception):
    """Some PE failed, and every PE has printed why."""


def print_line(line: str, error: bool = False) -> None:
    """Print a line in one write, so that the lines of several PEs do not mix."""
    stream = sys.stderr if error else sys.stdout
    stream.write(line + "\n")
    stream.flush()


def print_success() -> None:
    print_line(f"[SUCCESS] demo run success in pe {shmem.my_pe()}")


def raise_if_any_failed(error_message: str | None) -> None:
    """Print `error_message`, and raise `DemoError` on every PE if any PE has one."""
    pe = shmem.my_pe()
    # Before the exchange: once one PE has failed, a launcher may kill the others.
    if error_message:
        print_line(f"[ERROR] pe {pe}: {error_message}", error=True)
    failed = np.empty(shmem.n_pes(), np.uint8)
    shmem.allgather(failed, np.array([error_message is not None], np.uint8))
    if failed.any():
        if not error_message:
            reason = f"stopping, because pe {failed.argmax()} failed"
            print_line(f"[ERROR] pe {pe}: {reason}", error=True)
        raise DemoError


def run_on_all_pes[T](step: Callable[[], T]) -> T:
    """Run a step that uses files; if it fails on one PE, raise `DemoError` on all."""
    error_message = None
    try:
        result = step()
    except (GoldenFileError, OSError) as error:
        error_message = str(error)
    raise_if_any_failed(error_message)
    return result


class ResultChecker:
    """Records a case's first mismatch. The PE continues, since its peers wait for its calls."""

    def __init__(self) -> None:
        self.error_message: str | None = None

    def fail(self, error_message: str) -> None:
        self.error_message = self.error_message or error_message

    def check_bits(self, label: str, actual: np.ndarray, expected: np.ndarray) -> None:
        """Check data that was only moved."""
        byte_indices = np.flatnonzero(actual.view(np.uint8) != expected.view(np.uint8))
        self._report_mismatch(label, actual, expected, byte_indices // actual.itemsize)

    def check_values(self, label: str, actual: np.ndarray, expected: np.ndarray) -> None:
        """Check computed data, treating all NaNs as equal."""
        with np.errstate(invalid="ignore"):
            indices = np.flatnonzero(actual != expected)
            both_nan = np.isnan(actual[indices]) & np.isnan(expected[indices])
        self._report_mismatch(label, actual, expected, indices[~both_nan])

    def _report_mismatch(
        self, label: str, actual: np.ndarray, expected: np.ndarray, indices: np.ndarray
    ) -> None:
        if indices.size:
            index = indices[0]
            self.fail(
                f"mismatch in {label}, index {index}: "
                f"actual {actual[index]!s}, expected {expected[index]!s}"
            )


@contextmanager
def report_case(name: object) -> Iterator[ResultChecker]:
    """Announce a case on PE 0, and report success only if it passed on every PE."""
    if shmem.my_pe() == 0:
        print_line(f"Case: {name} Started.")
    checker = ResultChecker()
    yield checker
    raise_if_any_failed(checker.error_message)
    if shmem.my_pe() == 0:
        print_line(f"Case: {name} Finished !! Result Correct !!")
