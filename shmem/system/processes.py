"""Queries about other processes, from /proc."""

import contextlib
import os
import stat
from typing import NamedTuple

from shmem.system.linux import read_kernel_file, read_stat_fields


class ProcessStatus(NamedTuple):
    state: bytes  # b"T" if stopped
    parent_pid: int
    caught_signals: int  # bit `number - 1` is set if the signal has a handler


def read_status(pid: int) -> ProcessStatus:
    fields = read_stat_fields(pid)  # starts at field 3
    return ProcessStatus(fields[0], int(fields[1]), int(fields[31]))


def read_process_file(pid: int | str, name: str) -> str:
    """Return the content of /proc/`pid`/`name`, or "" if access is denied or `pid` has exited."""
    with contextlib.suppress(OSError):
        return os.fsdecode(read_kernel_file(f"/proc/{pid}/{name}"))
    return ""


def get_descriptor_path(fd: int) -> str:
    """Return the path by which another process can open this process's `fd`."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def is_memfd(path: str, name: str) -> bool:
    """Check a `get_descriptor_path`: in another PID namespace it may be an unrelated file."""
    return os.readlink(path).startswith(f"/memfd:{name}")


def list_read_only_files(pid: int) -> list[str]:
    """Return what the read-only descriptors of `pid` refer to, such as "pipe:[12]"."""
    targets, directory = [], f"/proc/{pid}/fd"
    for name in os.listdir(directory):
        with contextlib.suppress(FileNotFoundError):
            # The mode of the link shows the descriptor's access mode.
            if not os.lstat(path := os.path.join(directory, name)).st_mode & stat.S_IWUSR:
                targets.append(os.readlink(path))
    return targets


def read_command_name(pid: int) -> str:
    return read_process_file(pid, "comm").strip()


def read_command_line(pid: int) -> str:
    return read_process_file(pid, "cmdline").replace("\0", " ")


def read_initial_environment(pid: int) -> dict[str, str]:
    """Return the environment that `pid` had at its last `execve`."""
    entries = read_process_file(pid, "environ").split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry)


def list_ancestors() -> list[int]:
    """Return the pids of this process's visible ancestors, the parent first."""
    ancestors, pid = [], os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            ancestors.append(pid)
            pid = read_status(pid).parent_pid
    return ancestors


def is_stopped_or_exited(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return read_status(pid).state in (b"T", b"t", b"Z")
    return True


def has_signal_handler(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(read_status(pid).caught_signals >> (number - 1) & 1)
    return False
