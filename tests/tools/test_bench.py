import csv
import json
import os
import pty
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from processes import (
    BIN,
    check_command,
    make_launch_command,
    run_command,
    start_process,
    wait_for_result,
)

from shmem.bench import sweep, timing
from shmem.bench.cli import main
from shmem.bench.operations import OPERATIONS, ProblemSize
from shmem.bench.options import get_sizes, make_parser
from shmem.bench.workload import PERIOD, Workload


def run_benchmarks(n_pes, command_lines, **options):
    """Run several command lines in one job, which saves starting one for each."""
    program = (
        "import sys; from shmem.bench.cli import main;"
        f"sys.exit(max(main(line.split()) for line in {command_lines}))"
    )
    return check_command(make_launch_command(n_pes, sys.executable, "-c", program), **options)


def test_bench_every_operation_eager_and_captured_is_correct(tmp_path):
    runs = [(name, replays) for name in OPERATIONS for replays in (0, 2)]
    options = "-b 12 -e 120000 -f 100 -n 2 -w 1 -r 1"
    lines = [f"{name} {options} -G {g} --json {name}{g}.json" for name, g in runs]
    assert run_benchmarks(3, lines, cwd=tmp_path).stderr == ""
    for name, replays in runs:
        results = json.loads((tmp_path / f"{name}{replays}.json").read_text())
        sizes = [0] if name == "barrier" else [12, 1200, 120000]
        assert [(r["size"], r["memory"], r["wrong"]) for r in results] == [
            (size, memory, 0) for size in sizes for memory in ("heap", "ordinary")
        ]


@pytest.mark.pes(2)
def test_bench_with_nccl_options_times_each_root_and_combines_times(tmp_path):
    path = tmp_path / "r.json"
    with patch.object(sweep, "time_own_calls", lambda group, *_: [4e-6, 2e-6][group.pe]):
        for average, expected in enumerate([4, 3, 2, 4]):
            options = f"-b 8 -e 8 -g 1 -t 1 -r all -a {average} --memory ordinary --json {path}"
            assert main(["broadcast_perf", *options.split()]) == 0
            results = json.loads(path.read_text())
            assert [(r["root"], round(r["time_us"]), r["wrong"]) for r in results] == [
                (root, expected, 0) for root in (0, 1)
            ]


def test_parser_accepts_nccl_operation_names():
    names = ["all_reduce", "all_gather_perf", "reduce", "All-To-All", "reduce_scatter", "send_recv"]
    expected = ["allreduce", "allgather", "reduce_to", "alltoall", "reduce_scatter", "sendrecv"]
    assert [make_parser().parse_args([name]).operation for name in names] == expected


def test_bench_rounded_averages_are_not_errors():
    output = run_benchmarks(3, ["allreduce -o avg -d int8,bfloat16,complex64 -b 4k -e 4k -n 1"])
    assert output.stdout.endswith("# Wrong elements: 0 OK\n")


@pytest.mark.parametrize("name", ["put", "get"])
def test_bench_prof_csv_has_row_per_size(name, tmp_path):
    line = f"{name} -b 3K -e 12K -f 4 -n 2 --blocks 3 --prof-csv out/blocks.csv"
    run_benchmarks(2, [line], cwd=tmp_path)
    header, *rows = csv.reader((tmp_path / "out/blocks.csv").read_text().splitlines())
    assert header[0] == "DataSize/B"
    assert [row[:4] for row in rows] == [["1024", "2", "3", "1"], ["4096", "2", "3", "4"]]
    for row in rows:
        assert len(row) == 9
        assert float(row[5]) == max(map(float, row[6:])) > 0


def test_bench_table_json_csv_and_plot_agree(tmp_path):
    options = "-b 1k -e 4KiB -f 4 -d float,int32 -o MAX --json r.json --csv r.csv --plot r.png"
    command = make_launch_command(2, BIN / "shmem-bench", "reduce_scatter", *options.split())
    output = check_command(command, cwd=tmp_path).stdout
    assert "size count type redop root" + " time algbw busbw #wrong" * 2 in " ".join(output.split())
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 8), dtype, "max", "-1"]
        for dtype in ("float32", "int32")
        for size in (1024, 4096)
    ]
    results = json.loads((tmp_path / "r.json").read_text())
    assert [row[column] for row in rows for column in (5, 9)] == [
        f"{result['time_us']:.2f}" for result in results
    ]
    for result in results:
        assert result["algbw"] == pytest.approx(result["size"] / result["time_us"] / 1000)
        assert result["busbw"] == pytest.approx(result["algbw"] / 2)
    with open(tmp_path / "r.csv", newline="") as file:
        assert list(csv.DictReader(file)) == [
            {key: "" if value is None else str(value) for key, value in result.items()}
            for result in results
        ]
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_bench_wrong_result_exits_with_status_1():
    program = (
        "import shmem, sys; from shmem.bench.cli import main; shmem.init();"
        "shmem.alltoall = lambda target, source: shmem.allgather(target[:-1], source[:-1]);"
        "sys.exit(main('alltoall -b 40 -e 40 --memory ordinary'.split()))"
    )
    result = run_command([sys.executable, "-c", program])
    assert result.returncode == 1
    assert result.stdout.endswith("# Wrong elements: 1 FAILED\n")


def test_bench_on_terminal_shows_progress_bar():
    master_fd, terminal_fd = pty.openpty()
    command = make_launch_command(2, BIN / "shmem-bench", "allgather", "-e", 16)
    with start_process(command, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}) as process:
        result = wait_for_result(process)
    os.close(terminal_fd)
    with open(master_fd, "rb", buffering=0) as master:
        assert b"%" in master.read(4096)
    assert result.returncode == 0
    assert len([line for line in result.stdout.splitlines() if line[0] != "#"]) == 2


def test_workload_count_errors_counts_each_element():
    count = 2 * PERIOD + 5
    pes = [
        Workload(
            OPERATIONS["reduce_scatter"], ProblemSize(pe, 3, count), np.dtype(np.int32), np.empty
        )
        for pe in range(3)
    ]
    blocks = sum(pe.source for pe in pes).reshape(3, count)
    assert pes[1].count_errors() == count
    pes[1].target[:] = blocks[2]
    assert pes[1].count_errors() > 0.9 * count
    pes[1].target[:] = blocks[1]
    assert pes[1].count_errors() == 0
    pes[1].target[[0, PERIOD, -1]] += 1
    assert pes[1].count_errors() == 3


@pytest.mark.parametrize(
    ("block_bytes", "steps"),
    [
        (32767, "barrier clock call call clock"),
        (32768, "write barrier clock call barrier clock write barrier clock call barrier clock"),
    ],
)
def test_time_calls_rewrites_only_large_input(block_bytes, steps, monkeypatch):
    log = []
    monkeypatch.setattr(timing, "perf_counter", lambda: log.append("clock") or len(log))
    group = SimpleNamespace(barrier=lambda: log.append("barrier"), reduce_max=lambda value: value)
    case = timing.Case(log.append, ("call",), block_bytes, lambda: log.append("write"), int)
    assert timing.time_calls(group, case, 2) == (1.5 if block_bytes < 32768 else 3)
    assert log == steps.split()


def test_timing_module_imports_only_numpy():
    program = (
        "import sys, numpy.random; before = set(sys.modules);"
        "import shmem.bench.timing, shmem.bench.workload;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(*new - sys.stdlib_module_names - {'numpy'})"
    )
    assert check_command([sys.executable, "-c", program]).stdout == "shmem\n"


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("-b 8 -e 100 -f 3", [8, 24, 72]),
        ("-b 0 -e 2", [0, 1, 2]),
        ("-b 1k -e 2K -i 512", [1024, 1536, 2048]),
        ("-b 1GiB", [2**30]),
        ("-e 4", [4]),
    ],
)
def test_get_sizes_follows_options(options, sizes):
    assert list(get_sizes(make_parser().parse_args(["scan", *options.split()]))) == sizes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allscatter", "invalid choice"),
        ("scan -b big", "not a size"),
        ("scan -b 2k -e 1k", "must not exceed"),
        ("scan -f 1", "from 2 up"),
        ("scan -i 0", "more than 100000 sizes"),
        ("scan -g 8", "shmemrun -n"),
        ("scan -a 4", "invalid choice"),
        ("scan -n 0", "from 1 up"),
        ("scan -d text", "unknown data type"),
        ("scan -o median", "expected all or sum"),
        ("scan --json no/such/directory/r.json", "existing directory"),
        ("scan --plot r.doc", "must end in"),
    ],
)
def test_bench_invalid_arguments_exit_with_status_2(arguments, message, capsys):
    with pytest.raises(SystemExit) as raised:
        main(arguments.split())
    assert raised.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
