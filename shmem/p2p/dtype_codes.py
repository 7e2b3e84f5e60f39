"""The one-word codes that stand for dtypes in packets, and their decoding for probes and errors."""

import ctypes
import pickle
import threading
from collections.abc import Callable

import numpy as np

from shmem.abi.layout import make_int64_fields
from shmem.abi.p2p import ITEMSIZE_SHIFT, OBJECT_DTYPE, Directory
from shmem.abi.signature import hash_dtype
from shmem.job.job import Job


class _Entry(ctypes.Structure):
    """A dtype that a PE has used, in its arena. The dtype's pickle follows."""

    _fields_ = make_int64_fields("previous", "code", "nbytes")


class DtypeCodes:
    """Each PE publishes its dtypes in a list, so that a receiver can look up any code."""

    def __init__(self, job: Job, directory: int, allocate: Callable[[int], int]) -> None:
        self._job, self._allocate = job, allocate
        self._decoded: dict[int, np.dtype] = {OBJECT_DTYPE: np.dtype(object)}
        self._head = directory + Directory.dtypes.offset
        self._lock = threading.RLock()
        self.pickles: dict[int, bytes] = {}  # by code, of this PE's dtypes
        self.remote_pickles: dict[int, bytes] = {}

    def encode(self, dtype: np.dtype) -> int:
        code = dtype.itemsize << ITEMSIZE_SHIFT | hash_dtype(str(dtype))
        with self._lock:
            if code not in self.pickles:
                pickled = pickle.dumps(np.lib.format.drop_metadata(dtype))
                address = self._allocate(ctypes.sizeof(_Entry) + len(pickled))
                previous = self._job.atomics.load(self._head)
                entry = bytes(_Entry(previous, code, len(pickled))) + pickled
                ctypes.memmove(address, entry, len(entry))
                self._job.atomics.exchange(self._head, address - self._job.segment.address)
                self.pickles[code] = pickled
        return code

    def decode(self, code: int, sender: int) -> np.dtype:
        """Return the dtype of a message from the PE `sender`; `object` for a pickled object."""
        if code not in self._decoded:
            pickled = self.pickles.get(code) or self.remote_pickles.get(code)
            self._decoded[code] = pickle.loads(pickled or self._read_pickle(code, sender))
        return self._decoded[code]

    def _read_pickle(self, code: int, pe: int) -> bytes:
        start = self._job.segment.address
        offset = self._job.atomics.load(
            start + self._job.states[pe].messages + Directory.dtypes.offset
        )
        while (entry := _Entry.from_address(start + offset)).code != code:
            offset = entry.previous
        return ctypes.string_at(start + offset + ctypes.sizeof(_Entry), entry.nbytes)

    def describe_elements(self, nbytes: int, code: int, sender: int) -> str:
        if code == OBJECT_DTYPE:
            return "a Python object"
        return f"{nbytes // max(code >> ITEMSIZE_SHIFT, 1)} elements of {self.decode(code, sender)}"
