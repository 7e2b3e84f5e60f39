"""The CPython and NumPy C API, as compiled entry points use it. Most functions need the GIL.

An entry point is a METH_FASTCALL builtin `(self, arguments, n_arguments)`; `self` is unused.
"""

from typing import Any

from numba import types

from shmem.abi.executor import OBJECT_HEADER, ArrayObject
from shmem.abi.layout import WORD
from shmem.abi.rma import DtypeObject
from shmem.native.intrinsics import alloca_words, as_words, call_pointer, get_runtime, make_accessor
from shmem.native.toolchain import external, native

incref = external("Py_IncRef", 1, types.none)
decref = external("Py_DecRef", 1, types.none)
release_gil = external("PyEval_SaveThread", 0)
acquire_gil = external("PyEval_RestoreThread", 1, types.none)
ensure_gil = external("PyGILState_Ensure", 0, types.int32)
restore_gil = external("PyGILState_Release", 1, types.none)
# Non-zero with the GIL. PyGILState_Check always returns 1 once a subinterpreter has existed.
holds_gil = external("PyThreadState_GetUnchecked", 0)
get_thread_id = external("PyThread_get_thread_ident", 0)
call_function = external("PyObject_Vectorcall", 4)
# Not PyLong_AsLongLong, which converts any value of 2**30 or more through an array of bytes.
to_word = external("PyLong_AsLong", 1)
from_word = external("PyLong_FromLongLong", 1)
from_double = types.ExternalFunction("PyFloat_FromDouble", types.int64(types.float64))
error_occurred = external("PyErr_Occurred", 0)
clear_error = external("PyErr_Clear", 0, types.none)
fetch_error = external("PyErr_GetRaisedException", 0)
restore_error = external("PyErr_SetRaisedException", 1, types.none)
list_size = external("PyList_Size", 1)
list_item = external("PyList_GetItem", 2)
append_item = external("PyList_Append", 2, types.int32)
dict_item = external("PyDict_GetItem", 2)
next_dict_item = external("PyDict_Next", 4, types.int32)  # needs no GIL, unlike a lookup
make_bytes = external("PyBytes_FromStringAndSize", 2)
get_bytes_data = external("PyBytes_AsString", 1)
get_bytes_size = external("PyBytes_Size", 1)
get_attribute = external("PyObject_GetAttr", 2)
is_subtype = external("PyType_IsSubtype", 2, types.int32)
set_item = external("PyObject_SetItem", 3, types.int32)
make_list = external("PyList_New", 1)
set_list_item = external("PyList_SetItem", 3, types.int32)
make_tuple = external("PyTuple_FromArray", 2)
make_bytearray = external("PyByteArray_FromStringAndSize", 2)
get_bytearray_data = external("PyByteArray_AsString", 1)
make_string = external("PyUnicode_FromStringAndSize", 2)
has_buffer_protocol = external("PyObject_CheckBuffer", 1, types.int32)
new_memoryview = external("PyMemoryView_FromObject", 1)
get_buffer = external("PyObject_GetBuffer", 3, types.int32)
release_buffer = external("PyBuffer_Release", 1, types.none)
allocate_object = external("PyType_GenericAlloc", 2)

SIGNED, UNSIGNED, FLOAT = b"iuf"  # values of DtypeObject.kind
TUPLE_ITEMS = tuple.__basicsize__
_as_dtype_fields = make_accessor(DtypeObject)
_as_array_fields = make_accessor(ArrayObject)


@native
def as_array(python_object: int) -> Any:
    return _as_array_fields(python_object + OBJECT_HEADER)


@native
def as_dtype(python_object: int) -> Any:
    return _as_dtype_fields(python_object + OBJECT_HEADER)


@native
def get_type(python_object: int) -> int:
    return as_words(python_object + OBJECT_HEADER - WORD)[0]


@native
def tuple_size(python_tuple: int) -> int:
    return as_words(python_tuple + OBJECT_HEADER)[0]


@native
def tuple_item(python_tuple: int, index: int) -> int:
    """Return a borrowed reference. This checks neither the type nor `index`."""
    return as_words(python_tuple + TUPLE_ITEMS)[index]


@native
def get_length(sequence: int) -> int:
    """Return the length of a list or tuple, or -1 for any other object."""
    if get_type(sequence) == get_runtime().list:
        return int(list_size(sequence))
    return int(tuple_size(sequence)) if get_type(sequence) == get_runtime().tuple else -1


@native
def get_item(sequence: int, index: int) -> int:
    is_list = get_type(sequence) == get_runtime().list
    return int(list_item(sequence, index) if is_list else tuple_item(sequence, index))


@native
def call_unary(function: int, argument: int) -> int:
    arguments = alloca_words()
    as_words(arguments)[0] = argument
    return int(call_function(function, arguments, 1, 0))


@native
def try_unpickle(frame: int, address: int, nbytes: int) -> int:
    """Call `unpickler.unpickle_frame`, which is in another library. Return 0 to fall back."""
    function, arguments = get_runtime().unpickle_frame, alloca_words()
    as_words(arguments)[0], as_words(arguments)[1], as_words(arguments)[2] = frame, address, nbytes
    return int(call_pointer(function, arguments)) if function else 0


@native
def take_frame_function() -> int:
    """Return the `run_in_frame` of the frameless call that has just begun, or 0.

    Call this before releasing the GIL, after which it could be that of another thread's call.
    """
    function, get_runtime().run_in_frame = get_runtime().run_in_frame, 0
    return int(function)


@native
def read_argument(arguments: int, index: int) -> int:
    """Return the value of the Python int `arguments[index]`."""
    return to_word(as_words(arguments)[index])


@native
def new_reference(python_object: int) -> int:
    incref(python_object)
    return python_object


@native
def fall_back() -> int:
    """Return the result of a fast path that has not handled a call, and has had no effect: None."""
    return int(new_reference(get_runtime().none))
