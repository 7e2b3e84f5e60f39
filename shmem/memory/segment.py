"""The shared memory of a job, which every PE maps whole.

The file holds the payload and then one extra huge page. That page lets each process shift the
payload to an aligned address inside its mapping, and holds the pid of each PE.
"""

import ctypes
import mmap
import os
import struct
import weakref

from shmem.abi.layout import HUGE_PAGE, round_up
from shmem.memory import shm_file
from shmem.system import cgroup, linux
from shmem.system.errors import BootstrapError, HeapError

_HUGE_PAGE_THRESHOLD = 1 << 20
_PID_STRUCT = struct.Struct("q")


def _compute_file_size(size: int) -> int:
    return round_up(size, HUGE_PAGE) + HUGE_PAGE


class Segment:
    """`size` sparse, zeroed bytes at `address`, valid while this object or a view of it lives."""

    def __init__(self, file: shm_file.SharedFile, size: int, limits: cgroup.MemoryLimits) -> None:
        self._file = file
        self._limits = limits
        self._close_file = weakref.finalize(self, os.close, file.fd)
        self._close_file.atexit = False  # exit handlers may still allocate
        if len(file.mapping) != _compute_file_size(size):
            raise OSError(f"{file.path} has the wrong size for a segment of {size} bytes")
        mapped_at = ctypes.addressof(ctypes.c_char.from_buffer(file.mapping))
        self.address = round_up(mapped_at, HUGE_PAGE)
        self.size = size
        self._shift = self.address - mapped_at
        linux.map_file_at(self.address, round_up(size, HUGE_PAGE), file.fd)
        self.buffer = memoryview(file.mapping)[self._shift : self._shift + size]

    @classmethod
    def create(cls, size: int) -> Segment:
        """Create a segment, which other processes can attach by its `path` until `unlink`."""
        limits = cgroup.MemoryLimits(cgroup.list_directories("memory"))
        try:
            file = shm_file.create_shared_file(
                _compute_file_size(size), limits.get_available_bytes()
            )
            try:
                return cls(file, size, limits)
            except BaseException:
                file.unlink()
                raise
        except OSError as error:
            raise BootstrapError(
                f"cannot create {size} bytes of shared memory: {error}. "
                "Check `ulimit -v` and `ulimit -f`, or choose a smaller heap"
            ) from None

    @classmethod
    def attach(cls, path: str, size: int) -> Segment:
        """Map the segment that another process of this user created."""
        try:
            limits = cgroup.MemoryLimits(cgroup.list_directories("memory"))
            return cls(shm_file.open_shared_file(path), size, limits)
        except (OSError, ValueError) as error:
            raise BootstrapError(f"cannot map the job's shared memory: {error}") from None

    @property
    def path(self) -> str:
        return self._file.path

    def unlink(self) -> None:
        """Remove the name, so that the kernel frees the memory when its last user exits."""
        self._file.unlink()

    def write_pid(self, pe: int) -> None:
        """Record this process as `pe`, which proves that it can write the segment."""
        self.write(self._get_pid_offset(pe), _PID_STRUCT.pack(os.getpid()))

    def write(self, offset: int, data: bytes) -> None:
        """Write `data` at `offset`. Unlike a store, this raises if no page can be allocated."""
        os.pwrite(self._get_fd(), data, offset)

    def get_used_bytes(self) -> int:
        return os.fstat(self._get_fd()).st_blocks * 512

    def read_pid(self, pe: int) -> int:
        """Return the pid that `write_pid` recorded for `pe`, or 0."""
        data = os.pread(self._get_fd(), _PID_STRUCT.size, self._get_pid_offset(pe))
        return _PID_STRUCT.unpack(data)[0]

    def reserve(self, offset: int, nbytes: int) -> None:
        """Commit the pages of a range, so that touching it cannot raise SIGBUS.

        Check `get_available_bytes` first: when memory runs out, the kernel kills a process.
        """
        self._check_range(offset, nbytes)
        try:
            # A failing fallocate releases its own pages, but not those of earlier steps.
            is_large = nbytes >= _HUGE_PAGE_THRESHOLD
            if is_large and nbytes + 2 * HUGE_PAGE <= self.get_available_bytes():
                self._reserve_in_steps(offset, offset + nbytes)
            elif nbytes:
                os.posix_fallocate(self._get_fd(), offset, nbytes)
        except OSError as error:
            raise HeapError(
                f"cannot back {nbytes} bytes with shared memory ({error.strerror}); "
                f"{self.get_available_bytes()} bytes are free"
            ) from None

    def _reserve_in_steps(self, offset: int, end: int) -> None:
        """Commit [`offset`, `end`) one huge page at a time, requesting a collapse of each.

        Huge pages save TLB misses and page faults, but shared memory seldom gets them by default.
        Older kernels undo a fallocate at any signal, so under a timer a long one would never end.
        """
        can_collapse = True
        for page in range(offset - offset % HUGE_PAGE, end, HUGE_PAGE):
            start = max(page, offset)
            if can_collapse:
                os.posix_fallocate(self._get_fd(), start, 1)  # a collapse needs one page
                can_collapse = linux.collapse_to_huge_page(self.address + page, HUGE_PAGE)
            os.posix_fallocate(self._get_fd(), start, min(page + HUGE_PAGE, end) - start)

    def release(self, offset: int, nbytes: int) -> None:
        """Release the whole pages inside a range. They read as zeros afterward."""
        self._check_range(offset, nbytes)
        start = round_up(offset, mmap.PAGESIZE)
        length = (offset + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length <= 0:
            return
        try:
            self._file.mapping.madvise(mmap.MADV_REMOVE, self._shift + start, length)
        except OSError:  # the pages are locked, or the kernel (gVisor) lacks MADV_REMOVE
            if self._close_file.alive:  # a closed segment's pages are never reused
                shm_file.release_file_range(self._get_fd(), start, length)

    def get_available_bytes(self) -> int:
        """Return the number of bytes that all PEs together can still reserve."""
        available = self._limits.get_available_bytes()
        if self._file.is_on_tmpfs:
            return min(available, shm_file.get_free_bytes(self._get_fd()))
        return available

    def close(self) -> None:
        """Close the file. The mapping remains valid while anything refers to it."""
        self._close_file()

    def _get_fd(self) -> int:
        if not self._close_file.alive:
            raise ValueError("the segment is closed")
        return self._file.fd

    def _get_pid_offset(self, pe: int) -> int:
        return round_up(self.size, HUGE_PAGE) + pe * _PID_STRUCT.size

    def _check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset <= offset + nbytes <= self.size:
            raise ValueError(
                f"{nbytes} bytes at offset {offset} exceed the segment size {self.size}"
            )
