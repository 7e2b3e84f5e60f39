"""Programs that import mpi4py, under the launcher: the alias, `Abort` and the executors."""

import sys

import pytest
from processes import SHMEMRUN, check_command, run_shmemrun, write_program

import shmem
from shmem import MPI
from shmem.mpi4py.futures import MPICommExecutor, MPIPoolExecutor, collect, compose


def test_alias_reaches_libraries_threads_and_subprocesses(tmp_path):
    (tmp_path / "library.py").write_text("from mpi4py.MPI import COMM_WORLD\n")
    source = """
        assert os.environ["PMI_SIZE"] == "2"
        import importlib.metadata, subprocess
        import mpi4py.rc
        mpi4py.rc.initialize = False
        thread = threading.Thread(target=__import__, args=["library"])
        thread.start()
        thread.join()
        from mpi4py import MPI
        from mpi4py.util import dtlib
        import library, shmem

        assert MPI is shmem.MPI is sys.modules["mpi4py.MPI"]
        assert library.COMM_WORLD is MPI.COMM_WORLD
        assert importlib.metadata.version("mpi4py") == mpi4py.__version__
        assert dtlib.from_numpy_dtype("f8").size == 8 and not MPI.Is_initialized()
        MPI.Init()
        ranks = MPI.COMM_WORLD.allgather(int(os.environ["PMI_RANK"]))
        if MPI.COMM_WORLD.rank == 0:
            subprocess.run([sys.executable, "-m", "mpi4py", "--mpi-lib-version"], check=True)
            print(ranks)
        MPI.Finalize()
        assert MPI.Is_initialized() and MPI.Is_finalized()
    """
    result = check_command([*SHMEMRUN, "--mpi4py", "-n", 2, write_program(tmp_path, source)])
    assert result.stdout.splitlines() == [f"shmem {shmem.__version__}", "[0, 1]"]


def test_abort_in_a_thread_ends_a_job_that_lacks_the_option(tmp_path):
    source = """
        from mpi4py import MPI
        assert MPI.COMM_WORLD.size == 2
        if MPI.COMM_WORLD.rank == 1:
            threading.Thread(target=MPI.COMM_WORLD.Abort, args=[7]).start()
        time.sleep(100)
    """
    result = run_shmemrun("-n", 2, write_program(tmp_path, source))
    assert result.returncode == 7
    assert "--mpi4py" in result.stderr


def test_futures_module_runs_the_programs_tasks_on_the_other_ranks(tmp_path):
    source = """
        from mpi4py import MPI
        from mpi4py.futures import MPIPoolExecutor, get_comm_workers

        class Result(int):
            pass

        def set_offset(value):
            global offset
            offset = value + get_comm_workers().allreduce(1)

        def add_offset(value):
            assert MPI.COMM_WORLD.rank != 0 and __name__ == "__worker__"
            return Result(value + offset)

        if __name__ == "__main__":
            for start in (10, 20):
                with MPIPoolExecutor(initializer=set_offset, initargs=[start]) as executor:
                    print(executor.num_workers, *executor.map(add_offset, range(5), chunksize=2))
    """
    runner = [sys.executable, "-m", "mpi4py.futures", write_program(tmp_path, source)]
    result = check_command([*SHMEMRUN, "--mpi4py", "-n", 3, *runner])
    assert result.stdout.splitlines() == ["2 12 13 14 15 16", "2 22 23 24 25 26"]


@pytest.mark.pes(1, 3)
def test_comm_executor_returns_results_and_exceptions():
    root = MPI.COMM_WORLD.size - 1
    with MPICommExecutor(root=root) as executor:
        if executor is None:
            assert MPI.COMM_WORLD.rank != root
            return
        assert list(executor.map(pow, range(50), [2] * 50)) == [x * x for x in range(50)]
        assert sorted(executor.starmap(max, [(1, 2), (4, 3)], unordered=True)) == [2, 4]
        futures = [executor.submit(abs, value) for value in (-1, -2)]
        assert compose(collect(futures), sum).result() == 3
        with pytest.raises(ZeroDivisionError):
            executor.submit(divmod, 1, 0).result()
        if root:
            assert "pickle" in str(executor.submit(lambda: 0).exception())
        assert executor.submit(abs, -5).result() == 5


def test_executor_without_workers_names_the_remedy():
    with pytest.raises(NotImplementedError, match=r"-m mpi4py\.futures"):
        MPIPoolExecutor().submit(abs, 1)
