"""Object code on disk. One process builds a missing file, while the others wait for it.

The code is executed, so only files and directories that no other user can modify are used.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from shmem.system import linux

_DIGEST_BYTES = hashlib.sha256().digest_size
# The timeout for a lock owner that is not runnable: it may have been stopped.
_LOCK_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.025
# A directory holds the code of one fingerprint. The least recently used entries are evicted.
_MAX_DIRECTORIES = 16
_MAX_DIRECTORY_BYTES = 128 << 20
_MIN_CHARGED_BYTES = 32 << 10  # for one file, which also bounds the file count
_FINGERPRINT_PATTERN = "[0-9a-f]" * 16


def read_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    if code := _read_code(path):
        return code
    with contextlib.ExitStack() as cleanup:
        for candidate in _iterate_candidates(path):
            with contextlib.suppress(OSError):
                descriptor = _open_private(candidate, os.O_RDWR | os.O_CREAT)
                break
        else:
            return build()
        cleanup.callback(os.close, descriptor)
        with contextlib.suppress(OSError):
            # Closing is not enough if another thread forks meanwhile.
            cleanup.callback(_release_lock, descriptor)
            _acquire_lock(descriptor)
        if code := _read_code(candidate):
            return code
        _write_file(descriptor, _get_owner_prefix() + b"%d" % threading.get_native_id())
        code = build()
        _write_file(descriptor, _compute_checksum(candidate, code) + code)
    with contextlib.suppress(OSError):  # another process may be evicting the same entries
        _evict_entries(candidate.parent)
    return code


def is_complete(path: Path) -> bool:
    return any(map(_read_code, _iterate_candidates(path)))


def _compute_checksum(path: Path, code: bytes) -> bytes:
    """Return a checksum that detects a truncated, corrupt or renamed file."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + code).digest()


def _read_code(path: Path) -> bytes | None:
    try:
        with open(_open_private(path, os.O_RDONLY), "rb") as file:
            content = file.read()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if _compute_checksum(path, code) != digest:
        return None
    with contextlib.suppress(OSError):  # eviction goes by modification time
        os.utime(path)
        os.utime(path.parent)
    return code


def _write_file(descriptor: int, content: bytes) -> None:
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, content, 0)


def _iterate_candidates(path: Path) -> Iterator[Path]:
    """Yield `path`, then its substitute in the temporary directory."""
    yield path
    import tempfile

    with contextlib.suppress(OSError):
        root = Path(tempfile.gettempdir()) / f"shmem-cache-{os.geteuid()}"
        root.mkdir(mode=0o700, exist_ok=True)
        if _is_private(root.lstat()):
            yield root / path.parent.name / path.name


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user and root can modify the file. False for a symbolic link."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not is_shared


def _open_private(path: Path, flags: int) -> int:
    """Open `path` if it and its directory are private. `O_CREAT` replaces a file that is not."""
    if flags & os.O_CREAT:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Through a descriptor, so that the directory cannot be replaced after the check.
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(directory)):
            raise PermissionError(f"another user can modify {path.parent}")
        with contextlib.suppress(FileNotFoundError):
            if not _is_private(os.lstat(path.name, dir_fd=directory)):
                if not flags & os.O_CREAT:
                    raise PermissionError(f"another user can modify {path}")
                os.unlink(path.name, dir_fd=directory)
        return os.open(path.name, flags | os.O_NOFOLLOW, 0o600, dir_fd=directory)
    finally:
        os.close(directory)


def _list_newest_first(directory: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    entries = [(path, path.lstat()) for path in directory.glob(pattern)]
    entries = [(path, status) for path, status in entries if _is_private(status)]
    return sorted(entries, key=lambda entry: -entry[1].st_mtime_ns)


def _evict_entries(directory: Path) -> None:
    """Delete only names that this module creates: the cache's root may hold other files."""
    total_bytes = 0
    for path, status in _list_newest_first(directory, "*.o"):
        total_bytes += max(status.st_size, _MIN_CHARGED_BYTES)
        if total_bytes > _MAX_DIRECTORY_BYTES:
            path.unlink(missing_ok=True)
    for old, _ in _list_newest_first(directory.parent, _FINGERPRINT_PATTERN)[_MAX_DIRECTORIES:]:
        with contextlib.suppress(OSError):
            for path in old.glob("*.o"):
                path.unlink()
            old.rmdir()


def _acquire_lock(descriptor: int) -> None:
    """Wait for the lock. The timeout counts only the time when its owner is not runnable."""
    remaining_seconds = _LOCK_TIMEOUT_SECONDS
    while remaining_seconds > 0:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_POLL_SECONDS)
        thread_id = os.pread(descriptor, 128, 0).partition(_get_owner_prefix())[2]
        if not (thread_id.isdigit() and linux.is_runnable(int(thread_id))):
            remaining_seconds -= _POLL_SECONDS


def _release_lock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@cache
def _get_owner_prefix() -> bytes:
    """Return the prefix of the builder's thread id in a locked file. Hosts may share the cache."""
    return f"{linux.get_host_id()} {linux.get_pid_namespace()} ".encode()
