"""The classes and functions of unsupported features. Each call raises NotImplementedError."""

from shmem.mpi4py.errors import ERR_FILE, ERR_SESSION, add_unsupported, unsupported
from shmem.mpi4py.group import Group
from shmem.mpi4py.handles import Handle


class File(Handle, error_class=ERR_FILE):
    pass


class Session(Handle, error_class=ERR_SESSION):
    pass


FILE_NULL = File._define("FILE_NULL", None)
SESSION_NULL = Session._define("SESSION_NULL", None)

add_unsupported(File, "file I/O", "Open Delete Create_errhandler Get_errhandler Set_errhandler")
add_unsupported(Session, "sessions", "Init Create_errhandler")
add_unsupported(Group, "sessions", "Create_from_session_pset")

Register_datarep = unsupported("Register_datarep", "file I/O")
Open_port = unsupported("Open_port", "dynamic processes")
Close_port = unsupported("Close_port", "dynamic processes")
Publish_name = unsupported("Publish_name", "dynamic processes")
Unpublish_name = unsupported("Unpublish_name", "dynamic processes")
Lookup_name = unsupported("Lookup_name", "dynamic processes")
Get_hw_resource_info = unsupported("Get_hw_resource_info", "hardware topologies")
Get_abi_version = unsupported("Get_abi_version", "C handles")
Get_abi_info = unsupported("Get_abi_info", "C handles")
Get_abi_fortran_info = unsupported("Get_abi_fortran_info", "C handles")
_addressof = unsupported("_addressof", "C handles")
_handleof = unsupported("_handleof", "C handles")
_sizeof = unsupported("_sizeof", "C handles")
