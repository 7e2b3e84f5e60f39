"""Golden files: raw, headerless, native-endian arrays that hold inputs and expected results.

This module needs no running job and does not load Numba. Nor does importing it load `numpy.random`,
whose seed forked PEs would share.
"""

import fcntl
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

StrPath = str | os.PathLike[str]

DEFAULT_DIRECTORY = Path("golden")
GRAPH_LENGTHS = (262144, 524288)
ADD_BLOCKS = 8
ADD_LENGTH = ADD_BLOCKS * 9 * 4096
ADD_DTYPE = np.dtype(np.float32)
_CANN_ADD_NAMES = "input/input_x.bin", "input/input_y.bin", "output/golden.bin"

# The C types whose names NumPy lacks or interprets differently.
_C_TYPES = {"int": "int32", "float": "float32"}


class GoldenFileError(ValueError):
    """A file does not hold the expected array."""


def parse_dtype(name: str) -> np.dtype:
    """Return the numeric dtype of a C or NumPy name. `int` and `float` have 32 bits, as in C."""
    numpy_name = name.strip().lower().removesuffix("_t")
    if numpy_name == "bfloat16":
        import ml_dtypes  # slow to load, so imported on demand

        return np.dtype(ml_dtypes.bfloat16)
    scalar = np.sctypeDict.get(_C_TYPES.get(numpy_name, numpy_name))
    if scalar is None or np.dtype(scalar).kind not in "biufc":
        raise ValueError(
            f"unknown data type {name!r}: use int, int32_t, float, float16_t, bfloat16_t "
            "or the name of a numeric NumPy type"
        )
    return np.dtype(scalar)


def read_file(path: StrPath, dtype: DTypeLike, count: int) -> np.ndarray:
    """Read a file that holds exactly `count` elements, or raise `GoldenFileError`."""
    dtype = np.dtype(dtype)
    nbytes = count * dtype.itemsize
    try:
        reason = _describe_size_error(os.stat(path), nbytes, count)
        if reason is None:
            return np.fromfile(path, dtype)
    except FileNotFoundError:
        reason = "is missing"
    except OSError as error:
        reason = f"cannot be read ({error.strerror})"
    raise GoldenFileError(f"{path} {reason}: expected {nbytes} bytes ({count} x {dtype.name})")


def _describe_size_error(status: os.stat_result, nbytes: int, count: int) -> str | None:
    size = status.st_size
    if stat.S_ISDIR(status.st_mode):
        return "is a directory"
    if not stat.S_ISREG(status.st_mode):
        return "is not a regular file"
    if size == nbytes:
        return None
    if size == 0:
        return "is empty"
    reason = f"is too {'short' if size < nbytes else 'long'} ({size} bytes"
    if size in [count * itemsize for itemsize in (1, 2, 4, 8, 16)]:
        reason += f", as if written with a {size // count}-byte data type"
    return reason + ")"


def write_file(path: StrPath, array: np.ndarray, offset: int = 0) -> None:
    """Write an array at a byte offset, under a file lock, so that PEs can share one file.

    The file and its parent directories are created if needed. The rest of the file is kept.
    """
    if offset < 0:
        raise ValueError(f"offset must not be negative, got {offset}")
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(offset)
        file.write(data.data)


@dataclass(frozen=True)
class AllgatherFiles:
    """Each PE's input of `length` elements, and all of them in PE order."""

    directory: Path
    length: int
    n_pes: int

    @classmethod
    def find(cls, directory: Path, n_pes: int) -> list[AllgatherFiles]:
        """Return the cases that `directory` holds for `n_pes` PEs, shortest first."""
        pattern = re.compile(rf"allgather_([1-9][0-9]*)_{n_pes}")
        matches = (pattern.fullmatch(path.name) for path in directory.glob("allgather_*"))
        if not (lengths := sorted(int(match[1]) for match in matches if match)):
            raise GoldenFileError(
                f"{directory} has no allgather_<length>_{n_pes} directory: "
                f"write one with `shmem-demo golden --pes {n_pes}`"
            )
        return [cls(directory, length, n_pes) for length in lengths]

    @property
    def golden_path(self) -> Path:
        return self.directory / f"allgather_{self.length}_{self.n_pes}" / "golden.bin"

    def get_input_path(self, pe: int) -> Path:
        return self.golden_path.with_name(f"input_gm_{pe}.bin")

    def read(self, pe: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Return the input of `pe` and the gathered array."""
        return (
            read_file(self.get_input_path(pe), dtype, self.length),
            read_file(self.golden_path, dtype, self.length * self.n_pes),
        )

    def write(self, dtype: np.dtype, random: np.random.Generator) -> None:
        self.golden_path.unlink(missing_ok=True)
        for pe in range(self.n_pes):
            values = _make_random_values(random, self.length, dtype)
            _overwrite_file(self.get_input_path(pe), values)
            write_file(self.golden_path, values, pe * values.nbytes)


@dataclass(frozen=True)
class AddFiles:
    """Two inputs and their sum, under `directory`."""

    directory: Path
    names: tuple[str, ...] = ("add/input_x.bin", "add/input_y.bin", "add/golden.bin")

    @classmethod
    def find(cls, directory: Path | None) -> AddFiles:
        """Return the first layout that has a file: ours, or that of CANN's samples.

        Without `directory`, ours is under ./golden and CANN's is in the working directory.
        """
        own, cann = cls(directory or DEFAULT_DIRECTORY), cls(directory or Path(), _CANN_ADD_NAMES)
        return next((each for each in (own, cann) if any(map(Path.exists, each.paths))), own)

    @property
    def paths(self) -> list[Path]:
        return [self.directory / name for name in self.names]

    def read(self, dtype: np.dtype = ADD_DTYPE) -> list[np.ndarray]:
        """Return x, y and the sum. The expected length is that of at least two of the files."""
        sizes = Counter(path.stat().st_size for path in self.paths if path.is_file())
        lengths = [size // dtype.itemsize for size, count in sizes.items() if count >= 2]
        length = max(lengths, default=0) or ADD_LENGTH
        return [read_file(path, dtype, length) for path in self.paths]

    def write(self, random: np.random.Generator) -> None:
        x, y = (_make_random_values(random, ADD_LENGTH, ADD_DTYPE) for _ in range(2))
        for path, values in zip(self.paths, (x, y, x + y), strict=True):
            _overwrite_file(path, values)


def generate(
    folder: StrPath,
    n_pes: int,
    dtype: DTypeLike = np.int32,
    lengths: Iterable[int] = GRAPH_LENGTHS,
    seed: int | None = None,
) -> None:
    """Write the files of all demos. Without a seed, the values differ at every call."""
    random = np.random.default_rng(seed)
    for length in lengths:
        AllgatherFiles(Path(folder), length, n_pes).write(np.dtype(dtype), random)
    AddFiles(Path(folder)).write(random)


def _overwrite_file(path: Path, array: np.ndarray) -> None:
    path.unlink(missing_ok=True)
    write_file(path, array)


def _make_random_values(random: np.random.Generator, length: int, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "biu":
        largest = 1 if dtype.kind == "b" else min(np.iinfo(dtype).max, 2**20)
        return random.integers(0, largest + 1, length).astype(dtype)
    return random.uniform(-10, 10, length).astype(dtype)
