import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import (
    BIN,
    assert_demo_success,
    make_launch_command,
    reserve_address,
    run_command,
    run_commands,
    start_process,
    wait_for_result,
    wait_until,
)

from shmem.kernels import golden
from shmem.kernels.demos.cli import main

PE_COUNTS = [1, 2, 3, 4, 8]
LENGTHS = [262144, 524288]


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    """Run in an empty directory, and check that no shared memory file leaks."""
    monkeypatch.chdir(tmp_path)
    before = set(os.listdir("/dev/shm"))
    yield
    # Jobs of other tests may be starting, and their files are removed too.
    new = set(os.listdir("/dev/shm")) - before
    wait_until(lambda: new.isdisjoint(os.listdir("/dev/shm")), 60)
    shutil.rmtree(tmp_path / "golden", ignore_errors=True)


def make_manual_commands(demo, n_pes, data_type="int", loops=3, first_cpu=0):
    address = reserve_address()
    return [
        [BIN / "shmem-demo", demo, n_pes, pe, address, 2, 0, first_cpu, data_type, loops]
        for pe in range(n_pes)
    ]


def make_demo_command(n_pes, *arguments):
    return make_launch_command(n_pes, BIN / "shmem-demo", *arguments)


def assert_passed(results, n_pes, cases):
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * len(results)
    output = "".join(result.stdout for result in results)
    assert_demo_success(output, n_pes)
    assert [line for line in output.splitlines() if "SUCCESS" not in line] == [
        f"Case: {case} {state}"
        for case in cases
        for state in ("Started.", "Finished !! Result Correct !!")
    ]


def assert_failed(results):
    for result in results:
        assert result.returncode != 0
        assert "SUCCESS" not in result.stdout
        assert "Traceback" not in result.stderr


def flip_low_bit(path, byte):
    with open(path, "r+b") as file:
        value = os.pread(file.fileno(), 1, byte)[0]
        os.pwrite(file.fileno(), bytes([value ^ 1]), byte)


@pytest.mark.parametrize(
    ("n_pes", "data_type"),
    [(1, "int32_t"), (2, "float16_t"), (3, "bfloat16_t"), (4, "float"), (8, "int")],
)
def test_graph_demo_started_manually_succeeds(n_pes, data_type):
    golden.generate("golden", n_pes, golden.parse_dtype(data_type))
    results = run_commands(reversed(make_manual_commands("graph", n_pes, data_type)))
    assert_passed(results, n_pes, LENGTHS)


@pytest.mark.parametrize("n_pes", PE_COUNTS)
def test_graph_demo_under_shmemrun_succeeds(n_pes):
    golden.generate("golden", n_pes)
    result = run_command(make_demo_command(n_pes, "graph", "--loops", 3))
    assert_passed([result], n_pes, LENGTHS)


def test_graph_demo_with_profile_prints_step_rows():
    golden.generate("golden", 2)
    result = run_command(make_demo_command(2, "graph", "--loops", 3, "--profile"))
    assert (result.returncode, result.stdout.count("BlockID FrameID")) == (0, 2)
    rows = [line.split() for line in result.stdout.splitlines() if ", step " in line]
    assert rows and all(int(row[3]) % 3 == 0 for row in rows)


@pytest.mark.parametrize("n_pes", PE_COUNTS)
def test_allgather_demo_external_golden_files_succeeds(n_pes):
    lengths = [1, 1001, 70001]
    for length in lengths:
        directory = Path(f"other files/allgather_{length}_{n_pes}")
        directory.mkdir(parents=True)
        bits = np.random.default_rng(length).integers(0, 2**16, (n_pes, length), np.uint16)
        bits.tofile(directory / "golden.bin")  # includes NaNs
        for pe in range(n_pes):
            bits[pe].tofile(directory / f"input_gm_{pe}.bin")
    option = ["--golden", "other files"]
    if n_pes % 2:
        commands = [
            command + option for command in make_manual_commands("allgather", n_pes, "float16_t")
        ]
    else:
        commands = [make_demo_command(n_pes, "allgather", "--dtype", "float16", *option)]
    assert_passed(run_commands(commands), n_pes, lengths)


@pytest.mark.parametrize("n_pes", PE_COUNTS)
def test_add_demo_stale_output_file_is_replaced(n_pes):
    golden.generate("golden", n_pes, lengths=[])
    golden.write_file("output/output.bin", np.ones(400_000, np.float32))  # longer, and stale
    command = make_demo_command(n_pes, "add") if n_pes > 1 else [BIN / "shmem-demo", "add"]
    assert_passed([run_command(command)], n_pes, [294912])
    assert Path("output/output.bin").read_bytes() == Path("golden/add/golden.bin").read_bytes()


def test_add_demo_reads_cann_layout():
    x, y = np.random.default_rng(0).uniform(1, 100, (2, 1000)).astype(np.float32)
    for name, values in ("input/input_x", x), ("input/input_y", y), ("output/golden", x + y):
        golden.write_file(f"{name}.bin", values)
    assert_passed([run_command([BIN / "shmem-demo", "add"])], 1, [1000])
    assert Path("output/output.bin").read_bytes() == (x + y).tobytes()
    Path("input/input_y.bin").unlink()
    with pytest.raises(golden.GoldenFileError, match=r"input/input_y\.bin is missing"):
        golden.AddFiles.find(Path.cwd()).read()


@pytest.mark.parametrize("n_pes", [1, 4])
def test_prepared_demo_each_collective_succeeds(n_pes):
    names = ["allgather", "allreduce", "reduce_scatter", "alltoall", "alltoallv"]
    cases = [f"{name} repeat {repeat}" for name in names for repeat in (1, 3)]
    assert_passed([run_command(make_demo_command(n_pes, "prepared"))], n_pes, cases)


def test_graph_demo_corrupt_golden_file_reports_index_and_values():
    golden.generate("golden", 2)
    path = Path("golden/allgather_524288_2/golden.bin")
    index = 600_000
    original = np.fromfile(path, np.int32)[index]
    flip_low_bit(path, 4 * index)
    results = run_commands(make_manual_commands("graph", 2))
    assert_failed(results)
    assert "524288 Finished" not in results[0].stdout
    for pe, result in enumerate(results):
        assert result.stderr == (
            f"[ERROR] pe {pe}: mismatch in replay 0, index {index}: "
            f"actual {3 * original}, expected {3 * (original ^ 1)}\n"
        )


def test_graph_demo_corrupt_nan_payload_reports_mismatch():
    """Negative integers read as floats are NaNs, and stay so with a low bit flipped."""
    golden.generate("golden", 1)
    files = golden.AllgatherFiles(Path("golden"), LENGTHS[0], 1)
    for path in (files.get_input_path(0), files.golden_path):
        golden.write_file(path, np.array([-5], np.int32), offset=40)
    flip_low_bit(files.golden_path, 41)
    results = run_commands(make_manual_commands("graph", 1, "float"))
    assert_failed(results)
    assert "mismatch in the gathered inputs, index 10" in results[0].stderr


@pytest.mark.parametrize(("demo", "directory"), [("allgather", "allgather_99_1"), ("add", "add")])
def test_allgather_and_add_demos_corrupt_golden_file_fail(demo, directory):
    golden.generate("golden", 1, lengths=[99])
    flip_low_bit(f"golden/{directory}/golden.bin", 200)
    result = run_command([BIN / "shmem-demo", demo])
    assert_failed([result])
    assert "index 50:" in result.stderr


def test_graph_demo_truncated_input_fails_on_all_pes():
    golden.generate("golden", 2)
    path = Path("golden/allgather_524288_2/input_gm_1.bin")
    path.write_bytes(b"short")
    results = run_commands(make_manual_commands("graph", 2))
    assert_failed(results)
    assert "pe 1 failed" in results[0].stderr
    assert f"{path} is too short (5 bytes): expected 2097152 bytes" in results[1].stderr


def test_allgather_demo_without_cases_fails():
    golden.generate("golden", 2, lengths=[5])
    result = run_command([BIN / "shmem-demo", "allgather"])
    assert_failed([result])
    assert "no allgather_<length>_1 directory" in result.stderr


def test_graph_demo_pinned_pe_killed_peers_raise_peer_error():
    golden.generate("golden", 3)
    with contextlib.ExitStack() as stack:
        commands = make_manual_commands("graph", 3, loops=10**6, first_cpu=5)
        pes = [stack.enter_context(start_process(command)) for command in commands]
        assert pes[0].stdout.readline() == "Case: 262144 Started.\n"
        cpus = sorted(os.sched_getaffinity(0))
        for pe, process in enumerate(pes):
            assert os.sched_getaffinity(process.pid) == {cpus[(pe % 2 + 5) % len(cpus)]}
        pes[1].kill()
        results = [wait_for_result(pes[0]), wait_for_result(pes[2])]
    assert_failed(results)
    for result in results:
        assert "PeerError" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("golden", "--pes"),
        ("golden --pes 0", "from 1 up"),
        ("golden --pes 2 --lengths 4,x", "got 'x'"),
        ("graph 2 0 127.0.0.1:1", "or none"),
        ("graph 2 0 127.0.0.1:1 2 0 0 int 1 9", "unrecognized arguments: 9"),
        ("graph two 0 127.0.0.1:1 2 0 0 int 1", "N_PES"),
        ("graph 2 2 127.0.0.1:1 2 0 0 int 1", "PE_ID must be less"),
        ("graph 2 -1 127.0.0.1:1 2 0 0 int 1", "argument PE_ID"),
        ("graph 2 0 127.0.0.1:1 0 0 0 int 1", "argument G_NPUS"),
        ("graph 2 0 127.0.0.1:1 2 1 0 int 1", "F_PE is the first"),
        ("graph 2 0 127.0.0.1:1 2 0 -1 int 1", "argument F_NPU"),
        ("graph 2 0 127.0.0.1:1 2 0 0 text 1", "unknown data type"),
        ("allgather 2 0 127.0.0.1:1 2 0 0 int 0", "argument LOOP_TIMES"),
        ("allgather 2 0 127.0.0.1:1 2 0 0 int 1 --loops 2", "conflict with"),
        ("add 1", "unrecognized"),
    ],
)
def test_demo_cli_invalid_arguments_prints_usage(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    errors = capsys.readouterr().err
    assert exit_info.value.code == 2
    assert errors.startswith("usage: shmem-demo")
    assert message in errors.splitlines()[-1]


def test_demo_cli_invalid_address_prints_usage():
    result = run_command([BIN / "shmem-demo", "graph", 2, 0, "127.0.0.1:port", 2, 0, 0, "int", 1])
    assert result.returncode == 2
    assert result.stderr.startswith("usage: shmem-demo graph")
