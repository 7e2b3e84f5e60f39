"""`mpi4py.util.pkl5`: communicators whose object messages use pickle protocol 5.

Every communicator here sends large buffers out of band, so these classes differ only in that
their point-to-point messages use this module's `pickle`.
"""

from typing import Any

from shmem.mpi4py import MPI
from shmem.mpi4py.MPI import ANY_SOURCE, ANY_TAG, PROC_NULL, ROOT, Pickle, Status

__all__ = [
    "ANY_SOURCE", "ANY_TAG", "PROC_NULL", "ROOT", "Comm", "Intercomm", "Intracomm", "Message",
    "Pickle", "Request", "Status", "pickle",
]  # fmt: skip

pickle = Pickle()


class Request(MPI.Request):
    pass


class Message(MPI.Message):
    _request_type = Request

    @staticmethod
    def _get_pickle() -> Pickle:
        return pickle


class Comm(MPI.Comm):
    _message_type = Message
    _request_type = Request

    @property
    def _pickle(self) -> Pickle:  # type: ignore[override]
        return pickle

    def irecv(self, *arguments: Any, **keywords: Any) -> MPI.Request:
        raise RuntimeError("pkl5 has no irecv, as in mpi4py: use mprobe(...).irecv()")


class Intracomm(Comm, MPI.Intracomm):
    pass


class Intercomm(Comm, MPI.Intercomm):
    pass
