"""Calls whose fast path runs without a Python frame."""

import sys

import numpy as np
import pytest

import shmem
from shmem import MPI
from shmem.abi.state import process


def list_python_calls(function):
    function(), function()
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    function()
    sys.setprofile(None)
    return names[1:]


@pytest.mark.pes(1)
def test_cached_calls_run_no_python_frame():
    comm, source, target = MPI.COMM_WORLD, np.ones(2), np.zeros(2)
    persistent = [comm.Recv_init(target, 0), comm.Send_init(source, 0)]
    persistent.append(comm.Allreduce_init(source, np.zeros(2)))
    for function in (
        lambda: shmem.allreduce(target, source),
        lambda: shmem.broadcast(source, None, root=0),
        lambda: (shmem.isend(source, 0).wait(), shmem.recv(tag=0, pe=0, target=target)),
        lambda: comm.Allreduce(source, target, op=MPI.MAX),
        lambda: comm.Iallreduce(source, target).Wait(),
        lambda: MPI.Request.Waitall([comm.Isend(source, dest=0), comm.Irecv(target)]),
        lambda: (MPI.Prequest.Startall(persistent), MPI.Request.Waitall(persistent)),
    ):
        assert list_python_calls(function) == []


@pytest.mark.pes(1)
def test_invalid_argument_list_of_cached_call_raises_type_error():
    comm, data = MPI.COMM_WORLD, np.ones(2)
    for _ in range(3):
        comm.Bcast(data, 0)
    hit_count = process.mpi_collective_hits
    for arguments, keywords in (
        ((), {}),
        ((data, 0, 0), {}),
        ((data, 0), {"root": 0}),
        ((data,), {"rank": 0}),
    ):
        with pytest.raises(TypeError, match="argument"):
            comm.Bcast(*arguments, **keywords)
    with pytest.raises(AttributeError):
        MPI.Comm.Bcast(object(), data, 0)
    assert process.mpi_collective_hits == hit_count


@pytest.mark.pes(1)
def test_start_of_active_or_freed_request_raises():
    comm = MPI.COMM_WORLD
    request = comm.Barrier_init()
    alias = MPI.Prequest(request)
    with pytest.raises(MPI.Exception, match="is active"):
        MPI.Prequest.Startall([request, request])
    request.Wait()
    request.Free()
    with pytest.raises(MPI.Exception, match="was freed"):
        alias.Start()


@pytest.mark.pes(2)
def test_deadlock_of_cached_calls_names_them_and_their_lines():
    comm, data = MPI.COMM_WORLD, np.ones(2)
    for _ in range(3):
        comm.Allreduce(MPI.IN_PLACE, data)
        comm.Sendrecv(data.copy(), comm.rank, 0, data)
    hit_count = process.mpi_collective_hits + process.message_hits
    name, arguments = ("Recv", (data, 0)) if comm.rank else ("Allreduce", (MPI.IN_PLACE, data))
    with pytest.raises(shmem.DeadlockError) as caught:
        getattr(comm, name)(*arguments)
    assert caught.match(r"PE 0 waits in Comm.Allreduce\(.* at .*test_frameless_calls.py:\d+")
    assert caught.match(r"PE 1 waits in Recv\(.* at .*test_frameless_calls.py:\d+")
    assert process.mpi_collective_hits + process.message_hits == hit_count + 1


@pytest.mark.pes(2)
def test_mismatch_of_cached_call_names_it():
    comm = MPI.COMM_WORLD
    for _ in range(3):
        comm.Allreduce(MPI.IN_PLACE, np.ones(2))
    with pytest.raises(shmem.MismatchError, match=r"was in Allreduce\(\) at .*frameless_calls"):
        comm.Allreduce(MPI.IN_PLACE, np.ones(2 + comm.rank))
