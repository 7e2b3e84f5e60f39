"""shmemrun's command line, environment and output."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import (
    SHMEMRUN,
    TIMEOUT,
    assert_success,
    read_line,
    run_shmemrun,
    start_process,
    write_program,
)

import shmem
from shmem.launcher import options
from shmem.launcher.output import LineMerger

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
DESCRIBE = """
    import json
    print(json.dumps({**os.environ, "argv": sys.argv[1:], "cwd": os.getcwd(),
                      "cpus": sorted(os.sched_getaffinity(0))}))
"""


def get_descriptions(result):
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda pe: pe["RANK"])


def without_threads():
    return {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}


def test_shmemrun_passes_rank_arguments_and_options(tmp_path):
    write_program(tmp_path, DESCRIBE)
    result = run_shmemrun(
        *("-np", 3, "--oversubscribe", "--allow-run-as-root", "--wdir", tmp_path),
        *("-x", "GIVEN=a=b c", "-x", "PATH", "--heap-size", "1.5GiB"),
        *("--bind-to", "core", "--report-bindings"),
        *("program.py", "-n", "{pe}/{n_pes}", "{ipport}", '{"a": {x}}', "{:}", "", "--", "--help"),
        env=without_threads(),
    )
    cpus = sorted(os.sched_getaffinity(0))
    pes = get_descriptions(result)
    assert len(pes) == 3
    for number, pe in enumerate(pes):
        address = pes[0]["SHMEM_ADDRESS"]
        assert pe["argv"] == ["-n", f"{number}/3", address, '{"a": {x}}', ":", "", "--", "--help"]
        assert (pe["RANK"], pe["LOCAL_RANK"]) == (str(number),) * 2
        assert (pe["WORLD_SIZE"], pe["LOCAL_WORLD_SIZE"]) == ("3", "3")
        assert (pe["MASTER_ADDR"], pe["MASTER_PORT"]) == ("127.0.0.1", pes[0]["MASTER_PORT"])
        assert (pe["GIVEN"], pe["SHMEM_SYMMETRIC_SIZE"]) == ("a=b c", "1.5GiB")
        assert pe["cwd"] == str(tmp_path)
        assert pe["cpus"] == [cpus[number % len(cpus)]]
        assert [pe[name] for name in THREAD_VARIABLES] == ["1"] * 3
        assert f"PE {number} is bound to CPU {pe['cpus'][0]}" in result.stderr


def test_multiple_programs_share_job_and_keep_explicit_thread_count(tmp_path):
    program = write_program(tmp_path, DESCRIBE)
    result = run_shmemrun(
        *("-n", 1, "-x", "OMP_NUM_THREADS=7", program, "first", ":"),
        *("-n2", "-x", "ROLE=second", "-m", "program", "--", "{pe}"),
        cwd=tmp_path,
        env=without_threads(),
    )
    pes = get_descriptions(result)
    assert [pe["argv"] for pe in pes] == [["first"], ["--", "1"], ["--", "2"]]
    assert [pe.get("ROLE") for pe in pes] == [None, "second", "second"]
    for pe in pes:
        assert (pe["OMP_NUM_THREADS"], pe["WORLD_SIZE"]) == ("7", "3")
        assert "OPENBLAS_NUM_THREADS" not in pe
        assert pe["cpus"] == sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "name a program"),
        ("true", "-n N"),
        ("-n 1 -m", "name a program"),
        ("-n 1 true :", "name a program"),
        ("-n 1 true : true", "-n N"),
        ("-n 0 true", "from 1 to 256"),
        ("-n 99999999999 true", "from 1 to 256"),
        ("-n 200 true : -n 200 true", "not 400"),
        ("-n two true", "two"),
        ("-n 2 --stdin 2 true", "PEs 0 to 1"),
        ("-n 2 --stdin some true", "all or none"),
        ("-n 1 -x =1 true", "NAME=VALUE"),
        ("-n 1 --wdir /dev/null true", "not a directory"),
        ("-n 1 --ipport nowhere true", "not an address"),
        ("-n 1 --heap-size lots true", "not a size"),
        ("-n 1 --timeout nan true", "positive number"),
        ("-n 1 --hostfile hosts true", "--hostfile"),
    ],
)
def test_shmemrun_with_invalid_argument_names_it(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        options.parse_arguments(arguments.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "name, status", [("absent.py", 127), ("absent", 127), ("./data", 126), ("./garbage", 126)]
)
def test_shmemrun_with_unstartable_program_names_it(tmp_path, name, status):
    (tmp_path / "data").touch()
    (tmp_path / "garbage").touch(0o755)
    result = run_shmemrun("-n", 2, name, cwd=tmp_path)
    assert result.returncode == status
    assert name.removeprefix("./") in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_ipport_is_used_or_rejected_when_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        rejected = run_shmemrun("-n", 1, "--ipport", address, "echo", "{ipport}")
    assert (rejected.returncode, rejected.stdout) == (1, "")
    assert f"{address} is already in use" in rejected.stderr
    assert (
        run_shmemrun("-n", 1, "--ipport", address, "echo", "{ipport}").stdout
        == f"tcp://{address}\n"
    )


def test_version_and_info_options_print_details(tmp_path):
    assert run_shmemrun("--version").stdout == f"shmemrun {shmem.__version__}\n"
    cache = tmp_path / "[bold]"
    cache.mkdir()
    (cache / "entry").write_bytes(bytes(2**20))
    info = run_shmemrun("--info", env={**os.environ, "SHMEM_CACHE_DIR": str(cache)}).stdout
    assert f"Compile cache: {cache}, 1 files, 1.0 MiB" in info
    for part in ("Cores:", "Shared memory: /dev/shm", "SHMEM_SYMMETRIC_SIZE"):
        assert part in info


def test_launcher_imports_neither_numpy_nor_numba():
    program = (
        "import sys; from shmem.launcher import cli, run; cli.main(['-n', '2', 'true']);"
        "print(run(int, 2), {'numpy', 'numba', 'rich'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=TIMEOUT)
    assert output == "[0, 0] set()\n"


def test_output_lines_stay_whole_and_logs_keep_exact_bytes(tmp_path):
    program = write_program(
        tmp_path,
        r"""
        mark = bytes([0xF0 + int(os.environ["RANK"])])
        for size in (*range(1, 300), 300_000):
            for piece in (mark * size, b"\0", b"\n"):
                sys.stdout.buffer.write(piece)
        os.write(2, mark + b" unfinished")
        """,
    )
    logs = tmp_path / "new" / "logs"
    result = run_shmemrun("-n", 4, "--tag-output", "--log-dir", logs, program, text=False)
    assert result.returncode == 0
    lines = result.stdout.split(b"\n")[:-1]
    assert len(lines) == 4 * 300
    for pe in range(4):
        tag, mark = b"[%d] " % pe, bytes([0xF0 + pe])
        expected = [mark * size + b"\0" for size in (*range(1, 300), 300_000)]
        assert [line[4:] for line in lines if line.startswith(tag)] == expected
        assert (logs / f"pe{pe}.stdout").read_bytes() == b"\n".join([*expected, b""])
        assert tag + mark + b" unfinished" in result.stderr.split(b"\n")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.text("x\n", min_size=1, max_size=5))))
def test_output_merging_preserves_lines_of_each_pe(writes):
    output = bytearray()
    merger = LineMerger(output.extend, tag=True)
    for pe, text in writes:
        merger.add(pe, "stdout", text.encode())
        merger.flush()
    merger.flush(everything=True)
    for pe in range(3):
        shown = [line[4:] for line in output.decode().splitlines() if line[1] == str(pe)]
        assert shown == "".join(text for writer, text in writes if writer == pe).splitlines()


def test_binary_stdin_reaches_only_pe_0_unchanged():
    data = bytes(range(256)) * 4000
    result = run_shmemrun("-n", 3, "cat", input=data, text=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, data, b"")


def test_stdin_option_selects_the_readers():
    data = os.urandom(1 << 20)
    # PE 2 reads nothing until PE 0 has read all, and PE 1 closes its input.
    script = "case {pe} in 1) exit;; 2) until [ -s $0 ]; do sleep 0.05; done;; esac; wc -c >>$0"
    with tempfile.NamedTemporaryFile() as counts:
        command = "-n", 3, "sh", "-c", script, counts.name
        assert_success(run_shmemrun("--stdin", "all", *command, input=data, text=False))
        assert counts.read().split() == [b"%d" % len(data)] * 2
    for target, expected in (("1", "[1] text\n"), ("NONE", "")):
        result = run_shmemrun("-n", 2, "--tag-output", "--stdin", target, "cat", input="text\n")
        assert (result.returncode, result.stdout) == (0, expected)


def test_forwarded_input_that_arrives_in_parts_is_not_repeated():
    command = [*SHMEMRUN, "-n", 2, "--stdin", "all", "cat"]
    with start_process(command, stdin=subprocess.PIPE) as job:
        job.stdin.write("a long line\n")
        job.stdin.flush()
        assert [read_line(job), read_line(job)] == ["a long line"] * 2
        assert job.communicate("b\n", TIMEOUT) == ("b\nb\n", "")


def test_prompt_without_newline_is_shown_and_blocks_no_output(tmp_path):
    prompt_program = write_program(tmp_path, "print('hello', input('name? '))")
    late = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo other"
    command = [*SHMEMRUN, "-n", 1, prompt_program, ":", "-n", 1, "sh", "-c", late]
    with start_process(command, stdin=subprocess.PIPE) as job:
        assert read_line(job, end=b"? ") == "name?"
        (tmp_path / "go").touch()
        assert [read_line(job), read_line(job)] == ["", "other"]
        assert job.communicate("you\n", TIMEOUT) == ("hello you\n", "")


def test_closed_output_pipe_ends_job_without_message():
    with start_process([*SHMEMRUN, "-n", 2, "yes"]) as job:
        assert read_line(job) == "y"
        job.stdout.close()
        assert job.wait(TIMEOUT) == 141
        assert job.stderr.read() == ""


def test_output_write_error_fails_job():
    with (
        open("/dev/full", "w") as full,
        start_process([*SHMEMRUN, "-n", 1, "echo"], stdout=full) as job,
    ):
        assert job.wait(TIMEOUT) == 1
        assert "No space left" in job.stderr.read()


def test_output_with_many_inherited_descriptors_is_forwarded():
    script = 'ulimit -n 1200; for _ in {1..1100}; do exec {fd}</dev/null; done; exec "$@"'
    command = ["bash", "-c", script, "bash", *SHMEMRUN, "-n", "2", "echo", "{pe}"]
    assert sorted(subprocess.check_output(command, timeout=TIMEOUT).split()) == [b"0", b"1"]
