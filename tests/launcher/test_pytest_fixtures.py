"""Where the fixtures of a marked test run."""

import logging
import os
import sys

import numpy as np
import pytest

import shmem
from shmem import MPI
from shmem.launcher import pe_fixture


@pytest.fixture(scope="module")
def pytest_pid():
    return os.getpid()


@pytest.fixture(scope="module")
def rank():
    return shmem.my_pe()


@pytest.fixture(params=["int32", "float64"])
def heap_array(request, rank):
    array = shmem.full(4, rank + 1, request.param)
    yield array
    shmem.free(array)  # a collective


@pe_fixture
def reversed_team():
    team = shmem.Team.from_pes(range(shmem.n_pes())[::-1])
    yield team
    team.destroy()


@pe_fixture(name="pe_pid")
def get_pe_pid(pytest_pid):
    return pytest_pid, os.getpid()


@pytest.mark.pes(3)
def test_fixtures_that_call_shmem_run_on_pes(heap_array, reversed_team, rank, request):
    assert heap_array.dtype == request.node.callspec.params["heap_array"]
    assert (rank, reversed_team.my_pe()) == (shmem.my_pe(), 2 - shmem.my_pe())
    total = np.zeros_like(heap_array)
    shmem.allreduce(total, heap_array)
    assert total.tolist() == [6] * 4


@pytest.mark.pes(2)
def test_other_fixtures_run_in_pytest_process(pe_pid, pytest_pid):
    assert pe_pid == (pytest_pid, os.getpid())
    assert pytest_pid != os.getpid()


@pytest.fixture
def mpi_rank():
    return MPI.COMM_WORLD.rank


@pytest.mark.pes(2)
def test_fixture_that_reads_mpi_rank_runs_on_pes(mpi_rank):
    assert mpi_rank == shmem.my_pe()


@pytest.fixture
def patched_directory(mocker):
    return mocker.patch("os.getcwd", return_value=f"/pe{os.environ['RANK']}")


@pytest.mark.pes(2)
def test_process_bound_fixtures_act_on_pe(patched_directory, capsys, caplog, recwarn, pytestconfig):
    assert os.getcwd() == f"/pe{shmem.my_pe()}"
    patched_directory.assert_called_once_with()
    print("output of", shmem.my_pe())
    print("error", file=sys.stderr)
    assert capsys.readouterr() == (f"output of {shmem.my_pe()}\n", "error\n")
    logging.getLogger("library").warning("record of %d", shmem.my_pe())
    assert caplog.messages == [f"record of {shmem.my_pe()}"]
    np.float64(1) / np.float64(0)
    assert recwarn.pop().category is RuntimeWarning
    assert isinstance(pytestconfig.getoption("--forbid-skips"), bool)
    assert pytestconfig.getini("testpaths") == ["tests"]


@pytest.mark.pes(2)
class TestClassFixtures:
    @classmethod
    def setup_class(cls):
        cls.pid = os.getpid()

    @pytest.fixture(autouse=True)
    def store_rank(self):
        self.rank = shmem.my_pe()

    @pytest.fixture
    def rank(self, rank):
        return rank + 10

    def test_class_setup_and_method_fixtures_run_on_pes(self, rank):
        assert (self.pid, self.rank, rank) == (os.getpid(), shmem.my_pe(), shmem.my_pe() + 10)
