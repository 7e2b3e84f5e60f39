"""Tests for arrays that share memory, at equal addresses or through two mappings of one file."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from shmem.abi.state import process

type _Origin = tuple[tuple[bytes, bytes], int]  # the first two fields of a FileRange


class FileRange(NamedTuple):
    file: tuple[bytes, bytes]  # the device and the inode
    displacement: int  # a byte's address minus its offset in the file
    start: int  # offsets in the file
    stop: int


# By mapping, and by its length since a resize may move it.
_file_origins: WeakKeyDictionary[mmap.mmap, dict[int, _Origin]] = WeakKeyDictionary()
_OBJ_NAME = "obj"
process.memoryview, process.mmap, process.obj_name = id(memoryview), id(mmap.mmap), id(_OBJ_NAME)


def iterate_bases(array: np.ndarray) -> Iterator[object]:
    """Yield `array`, and each object through which it refers to its memory."""
    owner: object = array
    while owner is not None:
        yield owner
        # `as_strided` puts an object with a `base` of its own between two arrays.
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def _find_mapping(array: np.ndarray) -> mmap.mmap | None:
    *_, owner = iterate_bases(array)
    return owner if isinstance(owner, mmap.mmap) and array.nbytes else None


def _read_origin(address: int) -> _Origin:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            addresses, _, offset, device, inode = line.split()[:5]
            start, stop = (int(bound, 16) for bound in addresses.split(b"-"))
            if start <= address < stop:
                # Private anonymous memory has inode 0, and no second mapping.
                return (device, inode if inode != b"0" else addresses), start - int(offset, 16)
    raise ValueError(f"the array's memory at {address:#x} is not mapped: its mmap was closed")


def find_file_range(array: np.ndarray) -> FileRange | None:
    """Return the file range that `array` spans, if an `mmap.mmap` provides its memory."""
    if (mapping := _find_mapping(array)) is None:
        return None
    start, stop = byte_bounds(array)
    if (origin := _file_origins.get(mapping, {}).get(len(mapping))) is None:
        origin = _read_origin(start)
        _file_origins[mapping] = {len(mapping): origin}
    file, displacement = origin
    return FileRange(file, displacement, start - displacement, stop - displacement)


def may_overlap_in_file(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether `first` and `second` may overlap through two mappings of one file."""
    if (mapping := _find_mapping(first)) is None or _find_mapping(second) in (None, mapping):
        return False
    one, other = find_file_range(first), find_file_range(second)
    assert one and other
    return one.file == other.file and one.start < other.stop and other.start < one.stop


def may_alias(first: np.ndarray, second: np.ndarray) -> bool:
    """Extend `numpy.may_share_memory`, which compares only addresses, to file mappings."""
    return bool(np.may_share_memory(first, second)) or may_overlap_in_file(first, second)
