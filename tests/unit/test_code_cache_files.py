"""Which files of the compile cache are trusted, and which are evicted."""

import os
import tempfile

import pytest

from shmem.jit import object_cache
from shmem.jit.object_cache import read_or_build

OTHER_UID = 12345


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = tmp_path / "cache" / ("0" * 16) / "library.o"
    read_or_build(path, lambda: b"old")
    return path


def change_owner(path):
    if os.geteuid() != 0:
        pytest.skip("changing the owner requires root")
    os.chown(path, OTHER_UID, -1)


def replace_with_link(path):
    path.symlink_to(path.rename(path.with_name("moved")))


@pytest.mark.parametrize("is_directory", [False, True])
@pytest.mark.parametrize(
    "expose",
    [change_owner, replace_with_link, lambda p: p.chmod(0o770), lambda p: p.chmod(0o707)],
)
def test_cache_entry_that_another_user_controls_is_not_loaded(path, expose, is_directory):
    assert read_or_build(path, lambda: b"unused") == b"old"
    expose(path.parent if is_directory else path)
    assert read_or_build(path, lambda: b"new") == b"new"
    assert read_or_build(path, lambda: b"unused") == b"new"


def test_cache_renamed_directory_is_not_loaded(path):
    renamed = path.parent.rename(path.parent.with_name("1" * 16)) / path.name
    assert read_or_build(renamed, lambda: b"new") == b"new"


def test_cache_full_directory_evicts_least_recently_used_file(path, monkeypatch):
    monkeypatch.setattr(object_cache, "_MAX_DIRECTORY_BYTES", 3 * object_cache._MIN_CHARGED_BYTES)
    os.utime(path, (0, 0))
    for index in range(1, 6):
        read_or_build(path, lambda: b"unused")
        read_or_build(other := path.with_name(f"{index}.o"), lambda: b"code")
        os.utime(other, (index, index))
    assert sorted(os.listdir(path.parent)) == ["4.o", "5.o", "library.o"]


def test_cache_old_fingerprints_are_evicted_and_other_files_kept(path, monkeypatch):
    monkeypatch.setattr(object_cache, "_MAX_DIRECTORIES", 2)
    root = path.parent.parent
    (root / "build").mkdir()
    (root / "build" / "main.o").touch()
    for directory in root.iterdir():
        os.utime(directory, (0, 0))
    for index in range(1, 4):
        read_or_build(other := root / (str(index) * 16) / path.name, lambda: b"code")
        os.utime(other.parent, (index, index))
    assert sorted(os.listdir(root)) == ["2" * 16, "3" * 16, "build"]
    assert (root / "build" / "main.o").exists()
