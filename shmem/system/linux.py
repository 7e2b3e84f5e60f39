"""Wrappers of Linux system calls and /proc files."""

import contextlib
import ctypes
import errno
import itertools
import math
import mmap
import os
import select
import sys
from collections.abc import Callable, Iterable
from functools import cache
lazy from typing import Any

if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
    raise ImportError("shmem runs only on Linux, on x86-64 or AArch64")

FUTEX_SYSCALL = {"x86_64": 202, "aarch64": 98}[os.uname().machine]
FUTEX_WAIT = 0
FUTEX_WAKE = 1

# Pythons built against an old C library, as conda's are, have no functions for these two.
_MEMFD_CREATE_SYSCALL = {"x86_64": 319, "aarch64": 279}[os.uname().machine]
_PIDFD_OPEN_SYSCALL = 434  # the same on every architecture
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_IOV_MAX = 1024
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)


@cache
def _get_libc_function(name: str, return_type: type) -> Callable[..., int]:
    function = _libc[name]
    function.restype = return_type
    return function


def _call_libc(name: str, *arguments: int, return_type: type = ctypes.c_int) -> int:
    result = _get_libc_function(name, return_type)(*map(ctypes.c_long, arguments))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def copy_process_memory(
    pid: int, local: int, remote: int, ranges: Iterable[tuple[int, int]], is_write: bool
) -> None:
    """Copy each (offset, nbytes) of `ranges` to or from the address `remote` of process `pid`."""
    name = "process_vm_writev" if is_write else "process_vm_readv"
    for batch in itertools.batched(ranges, _IOV_MAX, strict=False):
        while batch:  # one call moves at most 2 GiB
            words = [
                word for base in (local, remote) for start, n in batch for word in (base + start, n)
            ]
            vectors, count = (ctypes.c_long * len(words))(*words), len(batch)
            addresses = ctypes.addressof(vectors), ctypes.addressof(vectors) + 16 * count
            arguments = pid, addresses[0], count, addresses[1], count, 0
            done, remaining = _call_libc(name, *arguments, return_type=ctypes.c_long), []
            for start, nbytes in batch:
                if done < nbytes:
                    remaining.append((start + done, nbytes - done))
                done = max(done - nbytes, 0)
            batch = tuple(remaining)


def open_pidfd(pid: int) -> int | None:
    """Return a descriptor that becomes readable when `pid` exits, or None if it has exited."""
    try:
        return _call_libc("syscall", _PIDFD_OPEN_SYSCALL, pid, 0)
    except OSError as error:
        # Kernels return the last two while `pid` is being reaped, or if a thread has reused it.
        if error.errno in (errno.ESRCH, errno.EINVAL, errno.ENOENT):
            return None
        if error.errno in (errno.ENOSYS, errno.EPERM):
            error.strerror = "shmem needs pidfd_open: Linux 5.3, and a sandbox that allows the call"
        raise


def wait_readable(sources: Iterable[Any], seconds: float = math.inf) -> set[int]:
    """Return the readable descriptors of `sources`. Unlike in `select`, they may exceed 1023.

    A wait ends after at most one hour.
    """
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return {fd for fd, _ in poller.poll(1000 * min(max(seconds, 0), 3600))}


def set_parent_death_signal(signal: int) -> None:
    """Request `signal` for this process when the thread that created it exits."""
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal, 0, 0, 0)


def become_subreaper() -> None:
    """Make orphaned descendants children of this process."""
    _call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def override_exit_status(status: int) -> None:
    """Make the process exit with `status` after Python has finalized."""
    _call_libc("__cxa_atexit", ctypes.cast(_libc["_exit"], ctypes.c_void_p).value or 0, status, 0)


def get_usable_cpus() -> list[int]:
    """Return the CPUs in the calling thread's affinity mask."""
    return sorted(os.sched_getaffinity(0))


def create_memfd(name: str, size: int = 0) -> int:
    """Create a sparse memfd of `size` bytes with mode 0600, which no file system limits."""
    text = ctypes.create_string_buffer(name.encode())
    fd = _call_libc("syscall", _MEMFD_CREATE_SYSCALL, ctypes.addressof(text), _MFD_CLOEXEC)
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_file_at(address: int, size: int, fd: int) -> None:
    """Replace part of a mapping that the caller owns with the start of a file."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _call_libc("mmap", address, size, access, flags, fd, 0, return_type=ctypes.c_long)


def collapse_to_huge_page(address: int, size: int) -> bool:
    """Return False before Linux 6.1, if the system forbids it, or if no huge page is free."""
    try:
        _call_libc("madvise", address, size, _MADV_COLLAPSE)
    except OSError:
        return False
    return True


def read_kernel_file(path: str) -> bytes:
    """Return the content of a file under /proc or /sys."""
    with open(path, "rb", buffering=0) as file:
        return file.read()


def parse_kernel_counter(table: bytes, name: bytes) -> int:
    """Return the integer after `name` in a `table` with the format of /proc/meminfo."""
    start = (b"\n" + table).index(b"\n" + name) + len(name)
    return int(table[start:].split(None, 1)[0])


def get_host_id() -> str:
    """Return an id that is equal for two processes exactly if they run on the same kernel."""
    return read_kernel_file("/proc/sys/kernel/random/boot_id").decode().strip()


def get_pid_namespace() -> int:
    """Return an id that is equal for two processes of a host exactly if they share pids."""
    return os.stat("/proc/self/ns/pid").st_ino


def get_memory_domain() -> str:
    """Return an id that is equal for processes that share pids, /dev/shm and loopback."""
    statuses = map(os.stat, filter(os.path.exists, ("/proc/self/ns/net", "/dev/shm")))
    inodes = (f"{status.st_dev}:{status.st_ino}" for status in statuses)
    return "-".join([get_host_id(), str(get_pid_namespace()), *inodes])


def read_stat_fields(task: int) -> list[bytes]:
    """Return the fields of proc_pid_stat(5) after the name, which may contain any character."""
    return read_kernel_file(f"/proc/{task}/stat").rpartition(b")")[2].split()


def is_runnable(thread: int) -> bool:
    """Return whether `thread`, of any process, is running or waiting for a CPU."""
    with contextlib.suppress(OSError):
        return read_stat_fields(thread)[0] == b"R"
    return False


def is_live(pid: int) -> bool:
    """Return whether `pid` exists, and is neither stopped nor a zombie."""
    with contextlib.suppress(OSError):
        return read_stat_fields(pid)[0] not in b"TtZX"
    return False


def list_descendants() -> list[int]:
    """Return the pids of all descendants of this process."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            children.setdefault(int(read_stat_fields(pid)[1]), []).append(pid)
    descendants = children.pop(os.getpid(), [])
    for pid in descendants:
        descendants += children.pop(pid, [])
    return descendants
