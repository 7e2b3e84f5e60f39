"""scripts/compare.py without its peers: target statuses, the docs pages and shmem's backend."""

import sys
from importlib import import_module

import pytest
from processes import ROOT, start_process


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: import_module(f"benchmarks.{name}")


def test_targets_use_fastest_peer_and_lower_bound(load):
    targets = load("targets")
    cases = [
        targets.CaseResult("allgather", 2**16, 2, {"heap": 1.0}, {"a": 9.0, "b": 4.0}, 0.5),
        targets.CaseResult("allgather", 300_000, 2, {"heap": 11.0}, {"a": 11.0, "b": 50.0}, 10.0),
    ]
    assert targets.require_mean("heap", 1.9)(cases)[1:3] == ("2.00x", True)
    assert not targets.require_mean("heap", 2.1)(cases).met
    assert targets.require_each("heap", 2)(cases)[1:3] == (
        "1 of 2; mean 2.00x; worst 1.00x (allgather 300 kB, 2 PEs)",
        False,
    )
    assert targets.require_each("heap", 2, tolerance=1.2)(cases).met
    assert not targets.require_each("heap", 2, tolerance=1.05)(cases).met


def test_worst_cases_exclude_those_near_lower_bound(load):
    cases = [
        load("targets").CaseResult(
            name, 100, 2, {"heap": 1.0, "ordinary": seconds}, {"mpich": 2.0}, bound
        )
        for name, seconds, bound in (
            ("ahead", 1.5, None),
            ("bound", 9.0, 8.0),
            ("behind", 4.0, 1.0),
        )
    ]
    reports = [load("suite_types").Report(name, "", [], cases) for name in ("first", "second")]
    lines = [line.split() for line in load("tables").format_worst_cases(reports).splitlines()[2:]]
    assert [(line[3], line[-2]) for line in lines] == [("behind", "0.50x"), ("ahead", "1.33x")]


def test_core_suite_judges_variants_and_merges_larger_machine(load, tmp_path):
    selection = load("suite_types").Selection(["broadcast"], [100, 70_000], core_count=4)
    suite = load("suites").SUITES["cores-large"]
    measurements = suite.list_measurements(selection)
    assert {(m.size, m.variant) for m in measurements if m.library == "intel"} == {
        (100, ""),
        (100, "rotate"),
        (70_000, ""),
        (70_000, "read"),
    }
    results = {m: 4.0 if m.library != "shmem" else 1.0 + 3 * bool(m.variant) for m in measurements}
    statuses = {status.target: status for status in suite.make_report(selection, results).statuses}
    assert statuses["4 PEs, heap: 2x (geometric mean)"][1:] == ("1.00x", False, "4.00x")
    assert statuses["8 PEs"].met is None and max(m.pes for m in measurements) == 4

    load("runner").save_results(tmp_path / "other.json", results)
    machine, reports = load("cli")._load_other_machine(tmp_path / "other.json")
    assert " cores (" in machine
    assert [(case.size, case.pes) for case in reports[0].cases] == [(70_000, 2), (70_000, 4)]


def test_compare_failing_case_loses_only_its_result(load, tmp_path, monkeypatch, capsys):
    cli, runner, types = load("cli"), load("runner"), load("suite_types")
    operations = ["allgather", "allreduce/float32/xor", "broadcast"]  # floats have no xor
    suite = types.GridSuite(
        "row", "", operations, [100], [2], [], peers=["mpich"], memories=["heap"]
    )
    measurements = suite.list_measurements(types.Selection())
    monkeypatch.setattr(cli, "SUITES", {"row": suite})
    monkeypatch.setattr(runner, "RESULTS_FILE", tmp_path / "figures.json")
    runner.save_results(runner.RESULTS_FILE, dict.fromkeys(measurements, 1.0))

    assert cli.main(["--reuse", "peers", "--allow-busy", "--rounds", "2", "--ms", "1"]) == 1
    output, errors = capsys.readouterr()
    assert "| allgather " in output and "| broadcast " in output and "| missed " in output
    assert errors.count("Failed: shmem: collective allreduce/float32/xor") == 1
    saved = runner.load_results(runner.RESULTS_FILE)[1]
    assert [m.operation for m in measurements if m not in saved] == [operations[1]]
    assert all((value == 1.0) == (m.library == "mpich") for m, value in saved.items())


def test_write_pages_replaces_only_text_between_markers(load, tmp_path, monkeypatch):
    docs, selection = load("docs"), load("suite_types").Selection()
    page = tmp_path / "performance.md"
    page.write_text(docs.PAGE.read_text())
    monkeypatch.setattr(docs, "PAGE", page)
    monkeypatch.setattr(docs, "CASES_PAGE", tmp_path / "cells.md")
    monkeypatch.setattr(docs, "PLOT", tmp_path / "plot.png")
    monkeypatch.setattr(load("libraries").Library, "get_version", lambda library: "1")

    def write_page(peer_seconds):
        suites = load("suites").SUITES.values()
        measurements = [m for suite in suites for m in suite.list_measurements(selection)]
        results = {m: 1e-6 if m.library == "shmem" else peer_seconds for m in measurements}
        docs.write_pages([suite.make_report(selection, results) for suite in suites])
        return page.read_text()

    assert "| missed " in write_page(0.5e-6)
    text = write_page(50e-6)  # beyond the highest target
    assert "50.00x" in text and "0.50x" not in text and "| missed " not in text
    assert text.count("## Method") == 1
    assert "## odd-sizes:" in docs.CASES_PAGE.read_text()
    assert docs.PLOT.read_bytes().startswith(b"\x89PNG")


def test_find_busy_processes_detects_spinning_process(load):
    with start_process([sys.executable, "-c", "while True: pass"]) as process:
        jobs = load("jobs")
        assert any(
            line.startswith(f"{process.pid} (")
            for _ in range(20)
            for line in jobs.find_busy_processes()
        )


@pytest.mark.parametrize("uses_torch", [False, True], ids=["native", "torch"])
@pytest.mark.slow
def test_shmem_backend_every_grid_suite_is_correct(load, uses_torch):
    if uses_torch:
        pytest.importorskip("torch")
    types = load("suite_types")
    suites = [
        suite
        for suite in load("suites").SUITES.values()
        if isinstance(suite, types.GridSuite) and (suite.workload == "torch_call") == uses_torch
    ]
    # Each operation of these suites compiles a loop. This subset covers all of their branches.
    subsets = {
        "scatter-reduce": ["none/vector", "add/rows", "max/dim0", "mean-noself/dim1"],
        "types": ["allreduce/int32/xor", "allgather/bfloat16", "allgather/S7"],
        "mpi4py-calls": ["allreduce", "v", "sendrecv/persistent", "probe", "subarray", "fence"],
        "mpi4py-programs": ["task_farm"],
        "compiled": ["barrier"],
        "compiled-one-sided": ["put"],
    }
    measurements = {
        measurement
        for suite in suites
        for measurement in suite.list_measurements(
            types.Selection(subsets.get(suite.name), [100, 40_000], [2])
        )
        if measurement.library == "shmem" and measurement.mode in ("", "mpi4py")
    }
    if not uses_torch:
        measurements.add(
            load("measurement").Measurement(
                "shmem", "collective", 2, "gather", 2**20, mode="no-cma"
            )
        )
    workloads = {m.workload for m in measurements}
    assert ("floor" in workloads) != uses_torch
    assert suites and workloads - {"floor"} == {suite.workload for suite in suites}
    results = load("runner").measure(sorted(measurements), rounds=1, seconds=0.0005)
    assert results.keys() == measurements
    assert min(results.values()) > 0


def test_process_metrics_growth_and_command_return_results(load):
    suites, selection = (
        load("suites").SUITES,
        load("suite_types").Selection(["graph", "allreduce"], [100]),
    )
    measurements = [
        next(
            m
            for m in suites[name].list_measurements(selection)
            if m.workload == name and m.name == operation
        )
        for name, operation in (("growth", "graph"), ("command", "allreduce"))
    ]
    results = load("runner").measure(measurements, rounds=1, seconds=0.0005)
    assert len(results) == 2 and min(results.values()) > 0
