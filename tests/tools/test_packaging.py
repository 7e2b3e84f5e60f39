"""The ways to install and start the product. pip fetches setuptools for each build."""

import os
import shutil
import signal
import site
import sys
import sysconfig
from pathlib import Path

import pytest
from processes import (
    ROOT,
    assert_demo_success,
    check_command,
    reserve_address,
    run_command,
    start_process,
    wait_for_result,
    wait_until,
)

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def copy_sources(destination):
    """Copy the source tree to `destination`, because builds write into it."""
    for directory in ("shmem", "kernels", "launcher", "scripts"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / directory, destination / directory, ignore=ignore)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, destination)
    return destination


def make_venv(path):
    """Create an environment that shares pip and the dependencies, but not shmem.

    Directories named in a .pth file are searched last, and their own .pth files are not read.
    """
    check_command([sys.executable, "-m", "venv", "--without-pip", path])
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": path}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return path / "bin"


def install_and_run_demo(requirement, directory):
    commands = make_venv(directory / "venv")
    check_command([commands / "python", *PIP[1:], "install", "--no-deps", "-I", requirement])
    options = {"cwd": directory, "env": os.environ | {"PYTHONPATH": ""}}
    program = "import shmem.kernels as k, shmem.launcher as l; print(k.__file__, l.__file__)"
    for module in check_command([commands / "python", "-c", program], **options).stdout.split():
        assert Path(module).is_relative_to(directory / "venv")
    demo = commands / "shmem-demo"
    check_command([demo, "golden", "--pes", 2], **options)
    result = check_command([commands / "shmemrun", "-n", 2, demo, "graph", "--loops", 2], **options)
    assert_demo_success(result.stdout, 2)
    assert result.stderr == ""


def test_install_from_wheel_runs_demo(tmp_path):
    check_command([*PIP, "wheel", "--no-deps", "-w", tmp_path, copy_sources(tmp_path / "source")])
    shutil.rmtree(tmp_path / "source")
    (wheel,) = tmp_path.glob("shmem-*-py3-none-any.whl")
    install_and_run_demo(wheel, tmp_path)


@pytest.mark.slow
def test_install_from_git_url_runs_demo(tmp_path):
    source = copy_sources(tmp_path / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        check_command(git + step)
    install_and_run_demo(f"git+{source.as_uri()}", tmp_path)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = copy_sources(tmp_path_factory.mktemp("clone") / "path with spaces")
    make_venv(clone / ".venv")
    return clone


def list_session_pids(session):
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.getsid(int(entry.name)) == session and (entry / "cmdline").read_bytes():
                pids.append(int(entry.name))
        except OSError:  # the process has exited
            continue
    return pids


def test_run_script_succeeds(clone, tmp_path):
    options = ["-pes", 3, "-ipport", reserve_address(), "-gnpus", 2, "-fpe", 0, "-fnpu", 1]
    result = check_command([clone / "scripts/run.sh", *options, "-type", "float"], cwd=tmp_path)
    assert_demo_success(result.stdout, 3)


@pytest.mark.parametrize("event", ["ctrl-c", "killed pe"])
def test_run_script_on_failure_leaves_no_pe(clone, event):
    with start_process(
        [clone / "scripts/run.sh", "-loops", 10**6], process_group=None, start_new_session=True
    ) as script:
        assert any("Started" in line for line in script.stdout)
        if event == "ctrl-c":
            os.killpg(script.pid, signal.SIGINT)
        else:
            pes = Path(f"/proc/{script.pid}/task/{script.pid}/children").read_text().split()
            os.kill(int(pes[0]), signal.SIGKILL)
        assert wait_for_result(script).returncode != 0
        wait_until(lambda: not list_session_pids(script.pid))


@pytest.mark.parametrize("arguments", ["-pes", "-pes 0", "-pes x", "-fpe 2", "-fpe 1", "-npus 1"])
def test_run_script_with_invalid_arguments_fails(clone, arguments):
    result = run_command([clone / "scripts/run.sh", *arguments.split()])
    assert result.returncode == 2
    assert result.stderr.startswith("usage:")


def test_import_in_checkout_root_finds_sibling_packages():
    # Without `site` no installed package is visible.
    program = "import shmem.launcher; print(shmem.launcher.__file__)"
    actual = check_command([sys.executable, "-S", "-c", program], cwd=ROOT).stdout.strip()
    assert actual == str(ROOT / "launcher" / "__init__.py")
