"""What the differential tests cannot compare: lifetimes, handlers, diagnosis and native calls."""

import inspect
import itertools
import math

import numpy as np
import pytest

import shmem
from shmem import MPI

WORLD = MPI.COMM_WORLD


@pytest.mark.pes(3)
def test_native_and_mpi_calls_share_a_communicator():
    assert (WORLD.rank, WORLD.size, WORLD.team) == (shmem.my_pe(), 3, shmem.TEAM_WORLD)
    reversed_comm, pes = WORLD.Split(0, -WORLD.rank), np.zeros(3, int)
    shmem.allgather(pes, np.array([shmem.my_pe()]), reversed_comm.team)
    assert pes.tolist() == reversed_comm.allgather(shmem.my_pe()) == [2, 1, 0]


@pytest.mark.pes(2)
def test_free_invalidates_aliases_and_runs_attribute_callbacks():
    deleted = []
    keyval = MPI.Comm.Create_keyval(
        lambda _, key, value: value + 1, lambda *a: deleted.append(a[2])
    )
    comm = WORLD.Dup()
    comm.Set_attr(keyval, 10)
    duplicate, request = comm.Idup()
    request.Wait()
    alias = MPI.Intracomm(duplicate)
    assert (alias.Get_attr(keyval), alias.allreduce(alias.rank + 1)) == (11, 3)
    duplicate.Free()
    comm.Free()
    assert (deleted, duplicate) == ([11, 10], MPI.COMM_NULL)
    for freed in (duplicate, alias):
        with pytest.raises(MPI.Exception, match="MPI_ERR_COMM"):
            freed.Barrier()


@pytest.mark.pes(2)
def test_idup_returns_before_the_other_rank_calls_it():
    if WORLD.rank == 1:
        WORLD.recv(source=0)
    duplicate, request = WORLD.Idup()
    if WORLD.rank == 0:
        WORLD.send("started", 1)
    request.Wait()
    assert duplicate.allgather(WORLD.rank) == [0, 1]


@pytest.mark.pes(2)
def test_a_thousand_unfreed_communicators_stay_usable():
    comms = [WORLD.Dup() for _ in range(1000)]
    for index in (0, 500, 999):
        assert comms[index].allreduce(index + WORLD.rank) == 2 * index + 1


@pytest.mark.pes(1)
def test_error_handler_runs_before_the_exception():
    calls, comm = [], WORLD.Dup()
    comm.Set_errhandler(MPI.Comm.Create_errhandler(lambda *arguments: calls.append(arguments)))
    with pytest.raises(MPI.Exception, match="dest must be") as raised:
        comm.Send(np.zeros(1), 4)
    assert calls == [(comm, MPI.ERR_RANK)]
    assert raised.value.error_class == MPI.ERR_RANK


@pytest.mark.pes(2)
def test_mismatch_names_both_mpi_calls_and_the_source_line():
    array = np.zeros(2)
    with pytest.raises(shmem.MismatchError) as raised:
        line_number = inspect.currentframe().f_lineno + 1
        WORLD.Bcast(array) if WORLD.rank else WORLD.Allreduce(MPI.IN_PLACE, array)
    for expected in ("Bcast", "Allreduce", f"test_communicators.py:{line_number}"):
        assert expected in str(raised.value)


@pytest.mark.pes(2)
def test_deadlock_names_both_mpi_calls_and_the_source_line():
    with pytest.raises(shmem.DeadlockError) as raised:
        line_number = inspect.currentframe().f_lineno + 1
        WORLD.Dup() if WORLD.rank else WORLD.Recv(np.zeros(1), 1)
    for expected in ("Dup", "Recv", f"test_communicators.py:{line_number}"):
        assert expected in str(raised.value)


def test_compute_dims_is_the_most_balanced_factorization():
    for nnodes, ndims in itertools.product(range(1, 80), (1, 2, 3)):
        divisors = [each for each in range(1, nnodes + 1) if nnodes % each == 0]
        grids = itertools.combinations_with_replacement(divisors, ndims)
        best_spread = min(grid[-1] - grid[0] for grid in grids if math.prod(grid) == nnodes)
        dims = MPI.Compute_dims(nnodes, ndims)
        assert (math.prod(dims), dims[0] - dims[-1]) == (nnodes, best_spread)
        assert dims == sorted(dims, reverse=True)
    assert MPI.Compute_dims(24, [0, 3, 0]) == [4, 3, 2]
    with pytest.raises(MPI.Exception, match="MPI_ERR_DIMS"):
        MPI.Compute_dims(7, [2, 0])


def test_unsupported_calls_raise_with_their_name():
    for name, call in [
        ("File.Open", lambda: MPI.File.Open(WORLD, "data")),
        ("Intracomm.Spawn", lambda: WORLD.Spawn("program")),
        ("Intracomm.Create_intercomm", lambda: WORLD.Create_intercomm(0, WORLD, 1)),
        ("Intracomm.Create_graph", lambda: WORLD.Create_graph([0], [])),
        ("Session.Init", MPI.Session.Init),
        ("Comm.py2f", WORLD.py2f),
        ("Datatype.handle", lambda: MPI.INT.handle),
    ]:
        with pytest.raises(NotImplementedError, match=f"MPI.{name}:"):
            call()
