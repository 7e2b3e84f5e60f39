"""Testing an mpi4py library with the marker and with `run`."""

import os

from processes import run_pytest, write_program

from shmem.launcher import run


def test_library_that_imports_mpi4py_runs_on_each_count(tmp_path):
    library = """
        from mpi4py import MPI

        RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

        def sum_ranks(comm):
            return comm.allreduce(RANK)
    """
    write_program(tmp_path, library, "library.py")
    write_program(tmp_path, "import library", "conftest.py")
    source = """
        import library, pytest
        from mpi4py import MPI

        pytestmark = pytest.mark.pes(2, 3, mpi4py=True)

        @pytest.fixture(scope="module")
        def rank():
            return MPI.COMM_WORLD.rank

        @pytest.mark.parametrize("comm", [MPI.COMM_WORLD], ids=["world"])
        @pytest.mark.parametrize("iteration", [0, 1])
        def test_sum(comm, rank, iteration):
            assert (rank, library.SIZE) == (int(os.environ["RANK"]), int(os.environ["PMI_SIZE"]))
            assert library.sum_ranks(comm) == sum(range(library.SIZE))

        def test_deadlock():
            MPI.COMM_WORLD.recv(source=0)
    """
    output = run_pytest(tmp_path, source, "-k", "not (deadlock and 3pes)").stdout
    assert "1 failed, 4 passed" in output, output
    assert "DeadlockError" in output and "MPI.COMM_WORLD.recv(source=0)" in output


def test_processes_are_replaced_only_if_a_global_communicator_outlives_its_test(tmp_path):
    library = """
        from mpi4py import MPI

        COMM = MPI.COMM_WORLD.Dup()
    """
    write_program(tmp_path, library, "library.py")
    source = """
        import pytest
        from mpi4py import MPI

        pytestmark = pytest.mark.pes(2, mpi4py=True)
        iterations = []

        @pytest.mark.parametrize("iteration", [0, 1, 2])
        def test_local_communicator(iteration):
            iterations.append(iteration)
            comm = MPI.COMM_WORLD.Dup()
            assert comm.sendrecv(iterations, 1 - comm.rank) == [*range(iteration + 1)]

        @pytest.mark.parametrize("iteration", [0, 1])
        def test_global_communicator(iteration):
            import library

            assert library.COMM.allreduce(1) == 2
    """
    output = run_pytest(tmp_path, source).stdout
    assert "5 passed" in output, output


def test_run_gives_pes_the_alias():
    def gather_ranks():
        from mpi4py import MPI

        return MPI.__name__, MPI.COMM_WORLD.allgather(os.environ["PMI_RANK"])

    assert run(gather_ranks, 2, timeout=60, mpi4py=True) == [("shmem.mpi4py.MPI", ["0", "1"])] * 2
