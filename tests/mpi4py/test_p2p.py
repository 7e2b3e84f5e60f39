"""mpi4py's point-to-point calls, where they go beyond the native ones."""

import pickle
import threading

import numpy as np
import pytest

import shmem
from shmem import MPI
from shmem.abi.p2p import REQUEST_PAYLOAD_BYTES
from shmem.abi.state import process
from shmem.mpi4py.util import pkl5

pytestmark = pytest.mark.multi_host(2)

LONG = 50_000


def get_ranks():
    comm = MPI.COMM_WORLD
    return comm, comm.rank, 1 - comm.rank


def get_error_class(call, *arguments):
    with pytest.raises(MPI.Exception) as error:
        call(*arguments)
    return error.value.Get_error_class()


@pytest.mark.pes(2)
def test_sendrecv_with_any_buffer_form_matches_by_bytes_on_fast_path():
    comm, rank, peer = get_ranks()
    source, expected = np.arange(4.0) + rank, (np.arange(4.0) + peer).tobytes()
    status = MPI.Status()
    for sent, nbytes in [
        (source, 32),
        ([source, MPI.BYTE], 32),
        ((source, 3, MPI.DOUBLE), 24),
        ([source.tobytes(), "d"], 32),
        (source.tobytes(), 32),
        ([source, 2], 16),
        ([None, 0, MPI.INT], 0),
        (source.reshape(2, 2).T, 32),
    ]:
        for _ in ("slow path", "fast path"):
            target, initial_hits = bytearray(40), process.message_hits
            comm.Sendrecv(sent, peer, 5 + rank, target, status=status)
            assert target == expected[:nbytes] + bytes(40 - nbytes)
            assert (status.source, status.tag, status.count) == (peer, 5 + peer, nbytes)
        assert process.message_hits == initial_hits + 1
    assert status.Get_count(MPI.DOUBLE) == 4
    assert status.Get_count(MPI.INT.Create_contiguous(3)) == MPI.UNDEFINED

    column = MPI.DOUBLE.Create_vector(4, 1, 3).Commit()
    matrix, fortran = np.full((4, 3), -1.0), np.asfortranarray(np.arange(4.0).reshape(2, 2))
    request = comm.Irecv([matrix, 1, column], peer)
    comm.Send(fortran, peer)
    request.Wait()
    comm.Sendrecv([source, 2], peer, 0, [matrix.ravel()[1:], 1, column], peer)
    assert matrix.T.tolist() == [[0, 2, 1, 3], [peer, peer + 1, -1, -1], [-1] * 4]
    comm.Sendrecv_replace(source, peer)
    assert source.tobytes() == expected


@pytest.mark.pes(2)
def test_recv_of_truncated_message_raises_and_job_continues():
    comm, _, peer = get_ranks()
    for size in (3, LONG):
        target, statuses = np.zeros(size - 1), []
        sends = [comm.Isend(np.ones(size), peer) for _ in range(3)]
        assert get_error_class(comm.Recv, target, peer) == MPI.ERR_TRUNCATE
        assert get_error_class(comm.Irecv(target, peer).Wait) == MPI.ERR_TRUNCATE
        requests = [comm.Irecv(target, peer), *sends]
        assert get_error_class(MPI.Request.Waitall, requests, statuses) == MPI.ERR_IN_STATUS
        assert [status.error for status in statuses] == [MPI.ERR_TRUNCATE, 0, 0, 0]
        assert not (target.any() or any(requests))


@pytest.mark.pes(1)
def test_send_with_invalid_arguments_raises_as_mpi4py_and_sends_nothing():
    comm, data = MPI.COMM_WORLD, np.zeros(4)
    comm.Sendrecv([data, MPI.DOUBLE], 0, 0, data.copy())
    for error_class, call, arguments in [
        (MPI.ERR_RANK, comm.Send, (data, 1)),
        (MPI.ERR_RANK, comm.Isend, (data, MPI.ANY_SOURCE)),
        (MPI.ERR_RANK, comm.Sendrecv, (data, 0, 0, data.copy(), 7)),
        (MPI.ERR_TAG, comm.send, (1, 0, MPI.ANY_TAG)),
        (MPI.ERR_TAG, comm.Iprobe, (0, -5)),
        (MPI.ERR_COMM, MPI.COMM_NULL.Send, (data, 0)),
    ]:
        assert get_error_class(call, *arguments) == error_class
    for error, call, arguments in [
        (OverflowError, comm.Send, (data, 0, 1 << 31)),
        (TypeError, comm.Send, (data, None)),
        (TypeError, comm.Send, (7, 0)),
        (TypeError, comm.Recv, (data, 0, 0, "status")),
        (ValueError, comm.Send, ([data, -1, MPI.DOUBLE], 0)),
        (ValueError, comm.Send, ([bytes(7), MPI.DOUBLE], 0)),
        ((ValueError, BufferError), comm.Send, (data[::2], 0)),
        ((ValueError, MPI.Exception), comm.Send, ([data, 5, MPI.DOUBLE], 0)),
        (BufferError, comm.Irecv, (bytes(8),)),
        (pickle.PicklingError, comm.send, (lambda: 0, 0)),
    ]:
        with pytest.raises(error):
            call(*arguments)
    assert not comm.Iprobe()


@pytest.mark.pes(2)
def test_send_modes_complete_as_mpi_specifies():
    comm, rank, peer = get_ranks()
    source, target, status = np.full(LONG, rank), np.empty(LONG, int), MPI.Status()
    synchronous = comm.Issend(source[:1], peer, tag=MPI.COMM_WORLD.Get_attr(MPI.TAG_UB))
    comm.Bsend(source, peer, tag=2)
    source[1:] = -1
    message = comm.Mprobe(status=status)
    assert status.tag == 2**31 - 1 and comm.Probe(status=status) and status.tag == 2
    comm.Barrier()
    assert not synchronous.Test()
    comm.Barrier()
    comm.Recv(target)
    assert (target == peer).all()
    target[0] = -1
    message.Recv(target, status)
    assert target[0] == peer and status.count == 8 and not message
    synchronous.Wait()

    comm.Recv(target, MPI.PROC_NULL, status=status)
    assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
    request = comm.Irecv(target)
    request.Cancel()
    request.Wait(status)
    assert status.Is_cancelled()


@pytest.mark.pes(2)
def test_wait_families_complete_messages_collectives_and_user_requests():
    comm, rank, peer = get_ranks()
    source, targets, total = np.zeros(1, int), np.zeros((3, 1), int), np.zeros(1, int)
    persistent = [comm.Recv_init(targets[0], peer, 0), comm.Send_init(source, peer, 0)]
    for step in range(3):
        source[0] = 10 * step + rank
        MPI.Prequest.Startall(persistent)
        MPI.Request.Waitall(persistent)
        assert targets[0] == 10 * step + peer and all(persistent)

    requests, status = [comm.Irecv(targets[tag], peer, tag) for tag in range(3)], MPI.Status()
    for tag in (2, 0, 1):
        assert MPI.Request.Testsome(requests) == []
        comm.Barrier()
        comm.Send(source, peer, tag)
        assert MPI.Request.Waitany(requests, status) == status.tag == tag
        comm.Barrier()
    assert MPI.Request.Waitany(requests) == MPI.UNDEFINED

    user_request = MPI.Grequest.Start()
    threading.Timer(0.01, user_request.complete, ["result"]).start()
    requests, results = [user_request, comm.irecv(), comm.Iallreduce(source, total)], {}
    comm.send(rank, peer)
    while any(requests):
        results |= dict(zip(*MPI.Request.waitsome(requests), strict=True))
    assert results == {0: "result", 1: peer, 2: None} and total == 41


@pytest.mark.pes(2)
def test_object_messages_are_pickles_and_snapshots():
    comm, rank, peer = get_ranks()
    status, arrays = MPI.Status(), {"data": np.arange(LONG) + rank}
    requests = [comm.irecv(source=peer), comm.isend(arrays, peer)]
    arrays["data"] += 5
    assert np.array_equal(MPI.Request.waitall(requests)[0]["data"], np.arange(LONG) + peer)
    if rank == 0:
        comm.send(arrays, peer)
        assert comm.recv() == "reply"
    else:
        comm.Probe(status=status)
        comm.Recv(frame := bytearray(status.count))
        assert np.array_equal(pickle.loads(frame)["data"], np.arange(LONG) + 5)
        comm.Send(pickle.dumps("reply"), peer)

    MPI.pickle.__init__(lambda obj: repr(obj).encode(), bytes.decode)
    try:
        assert comm.sendrecv([rank], peer) == f"[{peer}]"
        assert pkl5.Intracomm(comm).sendrecv([rank], peer) == [peer]
    finally:
        MPI.pickle.__init__()


@pytest.mark.pes(2)
def test_deadlock_names_mpi_calls_and_queued_tags():
    comm, rank, peer = get_ranks()
    comm.send(None, peer, tag=1)
    calls = r"(?s)Recv\(tag=2\) \[queued: tag 1 from PE 1\] at .*test_p2p.py.* Waitany at "
    with pytest.raises(shmem.DeadlockError, match=calls):
        if rank == 0:
            comm.Recv(np.zeros(1), peer, tag=2)
        MPI.Request.Waitany([comm.irecv(tag=tag) for tag in (3, 4)])


@pytest.mark.pes(2)
def test_irecv_with_derived_datatype_unpacks_without_wait():
    comm, _, peer = get_ranks()
    indexed = MPI.DOUBLE.Create_indexed([1, 2, 1], [0, 2, 7]).Commit()
    vector, targets = MPI.DOUBLE.Create_vector(4, 1, 2).Commit(), np.full((2, 8), -1.0)
    comm.Sendrecv(np.ones(1), peer, 0, np.empty(1), peer)
    comm.Irecv([targets[0], 1, indexed], peer, 1).Free()
    comm.Irecv([targets[1], 1, vector], peer, 2).Free()
    squares = np.arange(70_000) ** 2 % 3 + np.arange(70_000) * 4
    scattered, target = MPI.DOUBLE.Create_indexed_block(1, squares).Commit(), np.zeros(280_000)
    request = comm.Irecv([target, 1, scattered], peer, 3)
    with pytest.raises(NotImplementedError, match=r"Request\.Free"):
        request.Free()
    comm.Barrier()
    for tag in (1, 2, 3):
        comm.Ssend(np.arange(3.0), peer, tag)
    comm.Barrier()
    assert targets[1].tolist() == [0, -1, 1, -1, 2, -1, -1, -1]
    assert targets[0].tolist() == [0, -1, 1, 2, -1, -1, -1, -1]
    assert request.Get_status() and target[squares[:4]].tolist() == [0, 1, 2, 0]


@pytest.mark.pes(2)
def test_matched_receive_with_invalid_buffer_keeps_its_message():
    comm, _, peer = get_ranks()
    source, target = np.arange(3.0), np.zeros(3)
    for _ in range(2):  # the second round takes the fast paths
        comm.Bsend(source, peer)
        message = comm.Mprobe(peer)
        alias = MPI.Message(message)
        with pytest.raises(TypeError):
            message.Recv("text")
        source += 1
        message.Recv(target)
        assert target.tolist() == (source - 1).tolist()
        assert get_error_class(alias.Recv, target) == MPI.ERR_REQUEST
        comm.send([1], peer)
        assert comm.mprobe(peer).recv() == [1]


@pytest.mark.pes(2)
def test_buffered_send_of_freed_array_raises():
    comm, _, peer = get_ranks()
    source = shmem.ones(3)
    comm.Bsend(source, peer)
    comm.Recv(np.empty(3), peer)
    shmem.free(source)
    with pytest.raises(ValueError, match="was freed"):
        comm.Bsend(source, peer)


@pytest.mark.pes(2)
def test_waitany_takes_a_mapping_and_only_lower_case_waits_unpickle():
    comm, _, peer = get_ranks()
    comm.Send(b"no pickle", peer)
    comm.Probe(peer)
    assert MPI.Request.Waitany({0: MPI.REQUEST_NULL, 1: comm.irecv(source=peer)}) == 1
    comm.send(7, peer)
    request = comm.irecv(source=peer)
    MPI.pickle.__init__(loads=lambda data: -pickle.loads(data))
    try:
        assert request.wait() == -7
    finally:
        MPI.pickle.__init__()


@pytest.mark.pes(2)
def test_synchronous_send_around_the_inline_limit_waits_for_its_receive():
    comm = MPI.COMM_WORLD
    peer, limit = 1 - comm.rank, REQUEST_PAYLOAD_BYTES
    for nbytes in (0, 1, limit, limit + 1) * 2:
        data = [np.arange(nbytes).astype("u1") + rank for rank in range(2)]
        requests = [comm.Issend(data[comm.rank], peer), comm.issend(bytes(nbytes // 2), peer, 1)]
        assert MPI.Request.Testsome(requests) == []
        comm.Barrier()
        received = np.full(nbytes, 255, "u1")
        comm.Recv(received, peer, 0)
        assert np.array_equal(received, data[peer])
        assert comm.recv(source=peer, tag=1) == bytes(nbytes // 2)
        MPI.Request.Waitall(requests)


@pytest.mark.pes(1)
def test_any_and_some_calls_reject_an_item_after_a_completed_request():
    comm, target = MPI.COMM_WORLD, np.zeros(1)
    for call in (MPI.Request.Waitany, MPI.Request.Testsome, MPI.Request.Testall) * 2:
        request = comm.Irecv(target, 0)
        comm.Send(np.ones(1), 0)
        with pytest.raises(TypeError, match="Request, not int"):
            call([request, 5])
        assert request and MPI.Request.Waitany([MPI.REQUEST_NULL, request]) == 1 and not request
