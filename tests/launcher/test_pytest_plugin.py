"""The pes marker: used here directly, and in suites of its own where tests must fail."""

import os
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from processes import PROGRAMS, TIMEOUT, get_process_state, run_pytest

import shmem


def gather_values(value):
    import numpy as np

    all_values = np.zeros(shmem.n_pes(), "int64")
    shmem.allgather(all_values, np.array([value], "int64"))
    return all_values.tolist()


@pytest.mark.pes(1, 3)
@pytest.mark.parametrize("scale", [lambda pe: pe, lambda pe: -2 * pe])
def test_marked_test_runs_on_every_pe_with_shared_tmp_path(scale, tmp_path):
    (tmp_path / str(shmem.my_pe())).touch()
    assert gather_values(scale(shmem.my_pe())) == [scale(pe) for pe in range(shmem.n_pes())]
    assert len(list(tmp_path.iterdir())) == shmem.n_pes()


# Separate processes: an array that another file's test has leaked keeps its old heap mapped. Numba
# leaks a function's array arguments when one of its callees raises.
@pytest.mark.pes(2, env={"POOL_NAME": "job isolation"})
@pytest.mark.parametrize(
    "leftover_state", ["allocation", "nested init", "finalize", "mismatch", "own heap", "none"]
)
def test_marked_test_after_any_leftover_state_gets_new_job(leftover_state, monkeypatch):
    assert "LEFT_BY_A_TEST" not in os.environ
    assert "shmem-heap" not in Path("/proc/self/maps").read_text()
    os.environ["LEFT_BY_A_TEST"] = "1"
    if leftover_state != "own heap":
        monkeypatch.setenv("SHMEM_SYMMETRIC_SIZE", "4M")
    shmem.init(heap_size=4 << 20 if leftover_state == "own heap" else None)
    assert not shmem.zeros(3 << 20, "uint8").any()
    assert gather_values(shmem.my_pe()) == [0, 1]
    if leftover_state == "finalize":
        shmem.finalize()
    elif leftover_state == "nested init":
        shmem.init()
    elif leftover_state == "mismatch":
        with pytest.raises(shmem.MismatchError):
            shmem.barrier_all() if shmem.my_pe() else gather_values(0)
            shmem.barrier_all()


@pytest.mark.pes(2)
@given(number=st.integers(-(2**62), 2**62), words=st.sets(st.text(max_size=3), max_size=4))
def test_hypothesis_draws_same_examples_on_every_pe(number, words):
    assume(number % 7)
    for value in (number, hash(tuple(words))):
        assert gather_values(value) == [value, value]


@pytest.mark.pes(2, timeout=TIMEOUT, env={"FROM_MARKER": 5})
class TestClass:
    def setup_method(self):
        self.owner = os.getpid()

    @pytest.mark.filterwarnings("error::UserWarning")
    def test_marked_method_gets_instance_environment_and_warning_filters(self):
        assert self.owner != os.getpid()
        assert b"FROM_MARKER=5\0" in Path("/proc/self/environ").read_bytes()
        with pytest.raises(UserWarning):
            warnings.warn("an error here", stacklevel=1)


@pytest.mark.parametrize("size", [pytest.param("2", marks=pytest.mark.pes(2))])
def test_marker_on_one_parameter_applies(size):
    assert os.environ["WORLD_SIZE"] == size


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    source = (PROGRAMS / "marked_suite.py").read_text()
    output = run_pytest(directory, source, "--junitxml=report.xml", "-rP").stdout
    cases = ElementTree.parse(directory / "report.xml").iter("testcase")
    return {case.get("name"): case for case in cases}, output


@pytest.mark.parametrize(
    "name, outcome, parts",
    [
        ("test_warm[2pes-0]", "skipped", ["a skip keeps the PEs"]),
        ("test_assertion[2pes]", "failure", ["At index 2 diff: 1 != 0", "PE 1 of 2 failed first"]),
        ("test_crash[2pes]", "failure", ["PE 1 was killed by SIGKILL"]),
        ("test_slow[1pes]", "failure", ["timed out after 0.5 s", "in test_slow"]),
        ("test_expected[1pes]", "skipped", ["pytest.xfail"]),
        ("test_early_return[2pes]", "failure", ["PeerError", "PE 0 of 2 failed first"]),
        ("test_falsified[2pes]", "failure", ["number=", "< 50", "PE 1 of 2 failed first"]),
        ("test_unpicklable[1pes]", "failure", ["the argument lock cannot be sent"]),
        ("test_subtests[1pes]", "failure", ["subtests fixture does not work on PEs"]),
        ("test_undeclared[1pes]", "failure", ["fixture lock must be a parameter"]),
        ("test_async[1pes]", "failure", ["async test does not run on PEs"]),
        ("test_zero[0pes]", "failure", ["from 1 to 256"]),
        ("test_bare", "failure", ["give the numbers of PEs"]),
        ("test_typo[1pes]", "failure", ["unknown argument timout"]),
        ("test_unittest", "error", ["unittest.TestCase"]),
    ],
)
def test_outcomes_are_reported(suite, name, outcome, parts):
    (result,) = suite[0][name]
    assert result.tag == outcome
    for part in parts:
        assert part in f"{result.attrib} {result.text}"


def get_captured_output(output, test, pe):
    section = output.partition(f" {test} _")[2]
    return section.partition(f"Captured stdout of PE {pe} call")[2].splitlines()[1]


def test_output_is_shown_for_each_pe(suite):
    for pe in range(2):
        assert get_captured_output(suite[1], "test_assertion[2pes]", pe) == f"printed by {pe}"


def test_warm_pes_free_unreferenced_jobs(suite):
    assert get_captured_output(suite[1], "test_heaps[1pes]", 0) == "0"


def test_pes_stay_warm_across_counts_until_failure(suite):
    names = ("test_warm[2pes-1]", "test_warm[1pes-1]", "test_after_crash[1pes]")
    assert [len(suite[0][name]) for name in names] == [0, 0, 0]
    first, second, replacement = (int(get_captured_output(suite[1], name, 0)) for name in names)
    assert first == second != replacement
    assert get_process_state(first) is None and get_process_state(replacement) is None


def test_marker_under_xdist_and_importlib_mode_works(tmp_path):
    source = """
        import pytest, shmem

        @pytest.mark.pes(2)
        @pytest.mark.parametrize("iteration", range(5))
        def test_job(iteration):
            shmem.barrier_all()
            assert (iteration, shmem.my_pe()) != (4, 1)
    """
    output = run_pytest(tmp_path, source, "-n", "2", "--import-mode=importlib").stdout
    assert "1 failed, 4 passed" in output
    assert "assert (4, 1) != (4, 1)" in output
    assert "PE 1 of 2 failed first" in output


def test_suite_without_marker_loads_only_hooks(tmp_path):
    source = """
        def test_modules():
            launcher = [name for name in sys.modules if name.startswith("shmem.launcher.")]
            assert sorted(launcher) == ["shmem.launcher.pytest", "shmem.launcher.pytest.plugin"]
            assert not {"numpy", "numba", "zmq", "cloudpickle"} & set(sys.modules)
    """
    assert "1 passed" in run_pytest(tmp_path, source).stdout
