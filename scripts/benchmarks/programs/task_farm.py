"""A master hands out small tasks as Python objects, to whichever worker reports next."""

from mpi4py import MPI

TASK_COUNT = 4000
READY, TASK, RESULT, STOP = range(4)

comm = MPI.COMM_WORLD
status = MPI.Status()

if comm.Get_rank() == 0:
    tasks = [{"id": index, "range": (index, index + 20)} for index in range(TASK_COUNT)]
    results, worker_count = {}, comm.Get_size() - 1
    while worker_count:
        message = comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
        if status.Get_tag() == RESULT:
            results[message["id"]] = message["sum"]
        if tasks:
            comm.send(tasks.pop(), dest=status.Get_source(), tag=TASK)
        else:
            comm.send(None, dest=status.Get_source(), tag=STOP)
            worker_count -= 1
    assert results == {index: 20 * index + 190 for index in range(TASK_COUNT)}
else:
    comm.send(None, dest=0, tag=READY)
    while True:
        task = comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
        if status.Get_tag() == STOP:
            break
        comm.send({"id": task["id"], "sum": sum(range(*task["range"]))}, dest=0, tag=RESULT)
comm.Barrier()
