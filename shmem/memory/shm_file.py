"""The file behind a segment: a `SharedMemory` object or, where /dev/shm is small, a memfd."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import sys
from multiprocessing import shared_memory
from typing import NamedTuple

from shmem.system import linux

SHM_DIRECTORY = "/dev/shm"

_PREFIX = "shmem-heap-"
_NAME_PATTERN = re.compile(_PREFIX + r"\d+-[0-9a-f]{16}")
_MEMFD_PATH = re.compile(r"/proc/\d+/fd/\d+")
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2


class SharedFile(NamedTuple):
    """An open file and a mapping of all of it. Other processes find it at `path`."""

    path: str
    fd: int
    mapping: mmap.mmap

    @property
    def is_on_tmpfs(self) -> bool:
        return os.path.dirname(self.path) == SHM_DIRECTORY

    def unlink(self) -> None:
        if self.is_on_tmpfs:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)


def create_shared_file(size: int, usable_memory: int) -> SharedFile:
    """Create a sparse file of `size` bytes with mode 0600."""
    _unlink_stale_files()
    required_bytes = min(size, usable_memory // 4)
    if not os.access(SHM_DIRECTORY, os.W_OK) or get_free_bytes(SHM_DIRECTORY) < required_bytes:
        fd = linux.create_memfd(_generate_name(), size)
        return _map_file(f"/proc/{os.readlink('/proc/self')}/fd/{fd}", fd)
    while True:
        file = _open_shared_memory(_generate_name(), size)
        # The lock excludes `_unlink_stale_files`, which may have run before it was acquired.
        fcntl.flock(file.fd, fcntl.LOCK_SH)
        if os.fstat(file.fd).st_nlink:
            return file
        os.close(file.fd)


def open_shared_file(path: str) -> SharedFile:
    """Open a file from `create_shared_file`. Validate `path`, since it comes from the network."""
    directory, name = os.path.split(path)
    if directory == SHM_DIRECTORY and _NAME_PATTERN.fullmatch(name):
        file = _open_shared_memory(name)
    elif _MEMFD_PATH.fullmatch(path) and os.readlink(path).startswith(f"/memfd:{_PREFIX}"):
        file = _map_file(path, os.open(path, os.O_RDWR))
    else:
        raise PermissionError(f"{path!r} is not a heap")
    status = os.fstat(file.fd)
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        os.close(file.fd)
        raise PermissionError(f"{path} is not private to this user")
    return file


def get_free_bytes(file: str | int) -> int:
    """Return the free bytes of the tmpfs that holds `file`, a path or a descriptor."""
    status = os.statvfs(file)
    has_limit = status.f_blocks > 0
    return status.f_bavail * status.f_frsize if has_limit else sys.maxsize


def release_file_range(fd: int, offset: int, nbytes: int) -> None:
    """Make a range of `fd` read as zeros, and deallocate it if the file system can."""
    if not _punch_hole(fd, offset, nbytes):
        # Writing only where data is nonzero leaves the holes of the sparse file unallocated.
        for start in range(offset, offset + nbytes, mmap.PAGESIZE):
            page = os.pread(fd, min(mmap.PAGESIZE, offset + nbytes - start), start)
            if page != (zeros := bytes(len(page))):
                os.pwrite(fd, zeros, start)


def _punch_hole(fd: int, offset: int, nbytes: int) -> bool:
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    return ctypes.CDLL(None).fallocate(fd, mode, ctypes.c_long(offset), ctypes.c_long(nbytes)) == 0


def _generate_name() -> str:
    return f"{_PREFIX}{os.getpid()}-{os.urandom(8).hex()}"


def _map_file(path: str, fd: int) -> SharedFile:
    try:
        return SharedFile(path, fd, mmap.mmap(fd, 0))
    except OSError:
        os.close(fd)
        raise


def _unlink_stale_files() -> None:
    """Unlink this user's segments whose creator was killed before it unlinked them."""
    with contextlib.suppress(OSError):
        for name in filter(_NAME_PATTERN.fullmatch, os.listdir(SHM_DIRECTORY)):
            path = os.path.join(SHM_DIRECTORY, name)
            # A failure means that the segment is in use, or that another process unlinked it.
            with contextlib.suppress(OSError):
                if os.lstat(path).st_uid == os.geteuid():
                    with open(path, "rb", buffering=0) as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        os.unlink(path)


def _open_shared_memory(name: str, new_size: int = 0) -> SharedFile:
    # The resource tracker is one more process, and unlinks a segment when any of its users exits.
    memory = shared_memory.SharedMemory(name, create=new_size > 0, size=new_size, track=False)
    # SharedMemory would close the mapping while arrays still use it.
    fd, mapping = map(vars(memory).pop, ("_fd", "_mmap"))
    return SharedFile(os.path.join(SHM_DIRECTORY, name), fd, mapping)
