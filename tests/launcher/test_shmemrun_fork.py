"""The fork server: a forked PE must be indistinguishable from a new interpreter."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import (
    BIN,
    PROGRAMS,
    SHMEMRUN,
    TIMEOUT,
    get_process_state,
    read_line,
    run_shmemrun,
    start_process,
    wait_until,
)

from shmem.launcher import forkserver, run
from shmem.launcher.supervisor import Command

# In a forked PE, /proc/self/environ shows the server's environment.
HEADER = """\
import atexit, os, signal, sys, threading, time
import numpy, shmem
forked = b"forkserver" in open("/proc/self/environ", "rb").read()
pe = int(os.environ["RANK"])
"""
DESCRIBE = (PROGRAMS / "describe_process.py").read_text()
SET_VARIABLE = "os.environ['OMP_NUM_THREADS'] = '2'"


def write_preloaded_program(directory, source):
    (directory / "program.py").write_text(HEADER + source)
    return directory / "program.py"


@pytest.mark.parametrize(
    "command",
    [["program.py"], ["-m", "program"], [sys.executable, "-c", DESCRIBE], ["./command"]],
    ids=["script", "module", "source", "executable"],
)
def test_forked_pe_state_equals_new_interpreter(tmp_path, command):
    (tmp_path / "program.py").write_text(DESCRIBE)
    (tmp_path / "command").write_text(f"#!{sys.executable}\n{DESCRIBE}")
    (tmp_path / "command").chmod(0o700)
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    if "-m" in command:
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text("import os, sys; sys.site_pid=os.getpid()")
        environment |= {"PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": ""}

    def describe_process(*flags):
        options = ("-n", 2, "--wdir", tmp_path, "--bind-to", "core", *flags)
        result = run_shmemrun(*options, *command, "{pe}", "-c", input="a\r\nb", env=environment)
        assert (result.returncode, result.stderr) == (0, "")
        return zip(*sorted(map(json.loads, result.stdout.splitlines())), strict=True)

    _, forked, seen, (first, second) = describe_process()
    _, forked_anyway, expected, _ = describe_process("--no-fork")
    assert (forked, forked_anyway) == ((True, True), (False, False))
    for pe in range(2):
        assert seen[pe] == expected[pe]
    assert not set(first) & set(second)


def test_forked_pe_exit_equals_new_interpreter(tmp_path):
    source = """
unflushed = open(f"{sys.argv[1]}/{pe}", "w")
unflushed.write(str(forked))
def fail():
    raise KeyError("the cause")
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
shmem.barrier_all()
if pe == 0:
    fail()
"""
    program = write_preloaded_program(tmp_path, source)
    result = run_shmemrun("-n", 2, "--log-dir", tmp_path, program, tmp_path)
    assert result.returncode == 1
    for pe in range(2):
        assert (tmp_path / str(pe)).read_text() == "True"
        assert (tmp_path / f"pe{pe}.stdout").read_text() == "thread\nexit handler\n"
    frames = [line for line in (tmp_path / "pe0.stderr").open() if line.startswith("  File")]
    assert [frame.split('"')[1] for frame in frames] == [str(program)] * 2


def test_forked_pe_finalizes_objects_in_preloaded_modules(tmp_path):
    source = """
class Noisy:
    def __del__(self, write=os.write, text=b"%d " % forked):
        write(1, text)
shmem.api.lifecycle.kept = Noisy()
"""
    assert run_shmemrun("-n", 2, write_preloaded_program(tmp_path, source)).stdout.split() == [
        "1",
        "1",
    ]


def test_forked_pe_with_nothing_to_finalize_keeps_status_and_c_output(tmp_path):
    source = """
import ctypes
atexit.register(ctypes.CDLL(None).puts, b"buffered by C %d" % forked)
sys.exit(3 * pe)
"""
    result = run_shmemrun("-n", 2, write_preloaded_program(tmp_path, source))
    assert (result.returncode, result.stdout) == (3, "buffered by C 1\n" * 2)
    assert result.stderr == "shmemrun: the job failed because PE 1 exited with status 3\n"


def test_forked_pes_have_separate_output_and_status(tmp_path):
    program = write_preloaded_program(
        tmp_path, "print(pe, forked, os.getenv('ROLE'), *sys.argv[1:], flush=True); os._exit(0)"
    )
    sections = "-n", 3, program, ":", "-n", 1, program, "x", "y", ":", "-n", 2, "-x", "ROLE=b"
    result = run_shmemrun("--tag-output", *sections, program)
    assert result.returncode == 0
    endings = ["None"] * 3 + ["None x y"] + ["b"] * 2
    expected = {f"[{pe}] {pe} True {ending}" for pe, ending in enumerate(endings)}
    assert set(result.stdout.splitlines()) == expected


def test_forked_pe_can_spawn_main_module(tmp_path):
    source = """
import multiprocessing
if __name__ == "__main__" and pe == 1:
    child = multiprocessing.get_context("spawn").Process(target=print, args=("child", forked))
    child.start()
    child.join()
elif pe == 1:
    print(__name__)
"""
    assert (
        run_shmemrun("-n", 2, write_preloaded_program(tmp_path, source)).stdout
        == "__mp_main__\nchild True\n"
    )


@pytest.mark.parametrize("victim", ["launcher", "reaper"])
def test_forked_pes_end_when_launcher_or_reaper_is_killed(tmp_path, victim):
    source = "os.setsid(); print(forked, os.getppid(), os.getpid()); time.sleep(100)"
    with start_process([*SHMEMRUN, "-n", 2, write_preloaded_program(tmp_path, source)]) as job:
        (forked, reaper, first), (_, _, second) = (read_line(job).split() for _ in range(2))
        assert forked == "True"
        os.kill(job.pid if victim == "launcher" else int(reaper), signal.SIGKILL)
        wait_until(lambda: not any(map(get_process_state, (reaper, first, second))))


def test_forked_pe_crash_shows_stack(tmp_path):
    source = "if pe and forked: signal.raise_signal(signal.SIGABRT)"
    result = run_shmemrun(
        "-n",
        2,
        "--tag-output",
        write_preloaded_program(tmp_path, source),
        preexec_fn=disable_core_dumps,
    )
    assert result.returncode == 128 + signal.SIGABRT
    assert f'[1]   File "{tmp_path}/program.py", line 5 in <module>' in result.stderr


def disable_core_dumps():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@pytest.mark.parametrize(
    "library, status, message",
    [
        ("raise ImportError('broken')", 1, 'program.py", line 2, in <module>'),
        ("import os; os._exit(9)", 9, "PE 0 exited with status 9"),
        ("import time; time.sleep(100)", 124, "PEs still running: 0, 1"),
    ],
)
def test_fork_server_import_error_fails_job(tmp_path, library, status, message):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/numpy.py").write_text(library)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    limit = 1 if status == 124 else TIMEOUT
    result = run_shmemrun(
        "-n", 2, "--timeout", limit, write_preloaded_program(tmp_path, ""), env=environment
    )
    assert result.returncode == status
    assert message in result.stderr


def is_forked(directory, *arguments, **variables):
    argv = [sys.executable, *arguments]
    command = Command(argv, sys.executable, {**os.environ, **variables}, str(directory))
    return bool(list(forkserver.plan_program_servers({0: command, 1: command})))


@pytest.mark.parametrize(
    "source, expected",
    [
        ("import shmem", True),
        ("\ufeffimport os\r\nimport numpy as np\r\nimport shmem, torch\r\nos.environ['A']", True),
        ("import numpy", False),
        ("import os; os.environ['OMP_NUM_THREADS'] = '3'; import numpy, shmem", False),
        ("import shmem; from os import environ as e; e.update(A=''); shmem.init()", False),
        ("import settings, numpy, shmem", False),
        ("from . import settings\nimport numpy, shmem", False),
        ("import numpy, sys; sys.path.insert(0, 'other'); import shmem", False),
        ("import shmem; (", False),
        ("import shmem\0", False),
    ],
)
def test_fork_server_accepts_only_programs_that_cannot_affect_imports(tmp_path, source, expected):
    (tmp_path / "program.py").write_text(source)
    assert is_forked(tmp_path, "program.py") == is_forked(tmp_path, "-m", "program") == expected


def test_fork_server_eligibility_depends_on_environment_and_directory(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text("import shmem")
    assert is_forked(tmp_path, "-m", "package")
    assert not is_forked(tmp_path, "-m", "package.absent")
    assert not is_forked(tmp_path, "-O", "-m", "package")
    assert not is_forked(tmp_path, "-m", "package", OMP_PROC_BIND="true")
    (tmp_path / "package/namespace").mkdir()
    assert not is_forked(tmp_path, "-m", "package.namespace.absent")
    (tmp_path / "package/__init__.py").write_text("import os; os.putenv('A', '')")
    assert not is_forked(tmp_path, "-m", "package")
    assert is_forked(tmp_path, "package/__main__.py")
    (tmp_path / "package/secrets.py").touch()
    assert not is_forked(tmp_path, "package/__main__.py")


@pytest.mark.parametrize("name", ["shmem-demo", "shmem-bench"])
def test_fork_server_accepts_installed_commands(tmp_path, name):
    command = Command([name], str(BIN / name), dict(os.environ), str(tmp_path))
    (server,) = forkserver.plan_program_servers({0: command, 1: command})
    check = f"import sys, {server.modules[0]}; sys.exit('numpy.random' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=TIMEOUT)


def test_run_forks_unless_function_could_affect_import():
    def describe_process():
        import numpy

        return server_directory in Path("/proc/self/environ").read_text(), numpy.random.random()

    def set_variable():
        os.environ["OMP_NUM_THREADS"] = "1"
        return "numpy" in sys.modules

    server_directory = os.path.dirname(forkserver.__file__)
    forked, draws = zip(*run(describe_process, 2, timeout=TIMEOUT), strict=True)
    assert forked == (True, True) and draws[0] != draws[1]
    assert run(set_variable, 2, timeout=TIMEOUT) == [False, False]


@pytest.mark.pes(2, env={"A_POOL": "of its own"})
def test_pes_marker_uses_fork_server():
    assert os.path.dirname(forkserver.__file__) in Path("/proc/self/environ").read_text()


def test_forked_pe_can_use_blas_threads(tmp_path):
    source = """
square = numpy.ones((400, 400))
print(forked, (square @ square)[0, 0], len(os.listdir("/proc/self/task")))
"""
    program, environment = (
        write_preloaded_program(tmp_path, source),
        {**os.environ, "OMP_NUM_THREADS": "2"},
    )
    reference = subprocess.check_output(
        [sys.executable, program], env={**environment, "RANK": "0"}, text=True, timeout=TIMEOUT
    )
    assert (
        run_shmemrun("-n", 2, program, env=environment).stdout
        == reference.replace("False", "True") * 2
    )


@pytest.mark.parametrize(
    "source, expected",
    [
        (f"import os, numpy, shmem\n{SET_VARIABLE}", True),
        (f"import os\nlazy import numpy\nlazy import shmem\n{SET_VARIABLE}", False),
        (f"import os, shmem\nlazy from numpy import ones\n{SET_VARIABLE}", False),
        (f"__lazy_modules__ = ['numpy']\nimport os, numpy, shmem\n{SET_VARIABLE}", False),
        ("import sys, numpy, shmem\nsys.path.insert(0, 'lib')\nimport secrets", False),
        ("import numpy, shmem\nimport plain", True),
        ("import numpy, shmem\nimport indirect", False),
    ],
)
def test_fork_server_lazy_import_or_path_change_prevents_fork(tmp_path, source, expected):
    (tmp_path / "program.py").write_text(source)
    (tmp_path / "plain.py").write_text("import json")
    (tmp_path / "indirect.py").write_text("import package")
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("from . import paths")
    (tmp_path / "package/paths.py").write_text("import sys; sys.path.insert(0, 'lib')")
    assert is_forked(tmp_path, "program.py") == expected


def test_fork_server_global_lazy_imports_prevent_fork(tmp_path):
    assert is_forked(tmp_path, "-c", "import numpy, shmem")
    assert not is_forked(tmp_path, "-c", "import numpy, shmem", PYTHON_LAZY_IMPORTS="all")
