"""The module `mpi4py.MPI`. Importing it starts no job: the first use of a communicator does."""

# ruff: noqa: F401, F403, F405
from shmem.mpi4py import errors as _errors
from shmem.mpi4py.cartesian import *
from shmem.mpi4py.comm import *
from shmem.mpi4py.constants import *
from shmem.mpi4py.datatype import *
from shmem.mpi4py.environment import *
from shmem.mpi4py.errhandler import *
from shmem.mpi4py.errors import *
from shmem.mpi4py.group import *
from shmem.mpi4py.info import *
from shmem.mpi4py.memory import *
from shmem.mpi4py.op import *
from shmem.mpi4py.p2p import *
from shmem.mpi4py.pickling import *
from shmem.mpi4py.predefined import *
from shmem.mpi4py.predefined import _typealign, _typecode, _typedict, _typedict_c, _typedict_f
from shmem.mpi4py.request import *
from shmem.mpi4py.request_generalized import *
from shmem.mpi4py.status import *
from shmem.mpi4py.unsupported import *
from shmem.mpi4py.unsupported import _addressof, _handleof, _sizeof
from shmem.mpi4py.window import *

Exception = _errors.MPIException

_HELPERS = {"Any", "Callable", "DatatypeState", "Handle", "Layout", "MAX_TAG", "NoReturn"}
__all__ = [name for name in dir() if name[0].isupper() and name not in _HELPERS]
__all__ += ["buffer", "get_vendor", "memory", "pickle"]
