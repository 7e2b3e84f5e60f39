"""The records of the fast path for foreign operands: arrays of other libraries, and scalars."""

from ctypes import Structure, c_int32, c_int64, c_uint8, c_uint16

from shmem.abi.layout import make_int64_fields

DLPACK_CPU = 1
DLPACK_BFLOAT, DLPACK_BOOL = 4, 6
DLPACK_KINDS: dict[int, str] = {0: "i", 1: "u", 2: "f", 5: "c", DLPACK_BOOL: "b"}  # by code
DTYPE_SLOTS = 256  # of `ForeignTypes.dtypes`


def get_dlpack_index(code: int, bits: int) -> int:
    """Return the index of a DLPack type in `ForeignTypes.dtypes`, after the ASCII characters."""
    return 128 + 16 * code + bits // 8


class DLTensor(Structure):
    _fields_ = (
        ("data", c_int64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        *make_int64_fields("shape", "strides", "byte_offset"),  # the strides count elements
    )


class BufferRecord(Structure):
    """CPython's Py_buffer."""

    _fields_ = (
        *make_int64_fields("data", "exporter", "nbytes", "itemsize"),
        ("is_read_only", c_int32),
        ("ndim", c_int32),
        *make_int64_fields("format", "shape", "strides", "suboffsets", "internal"),
    )


class BufferFormat(Structure):
    """The start of a format string."""

    _fields_ = (("code", c_uint8), ("terminator", c_uint8))


class ForeignTypes(Structure):
    """What compiled code needs to view a foreign operand. Python objects are borrowed."""

    _fields_ = make_int64_fields(
        "new_array",  # PyArray_NewFromDescr
        "scalar_to_array",  # PyArray_FromScalar
        "export_tensor",  # torch's DLPackDLTensorFromPyObjectNoSync
        "dtypes",  # address of a dtype or 0 for each buffer format character and DLPack type
        "convert",  # the slow path: returns an array, or its argument if that is invalid
        *("generic", "tensor"),  # types; `tensor` is 0 until torch has been imported
        *("dlpack_name", "is_neg_name", "requires_grad_name"),  # of attributes
        *("heap_offsets", "heap_allocations"),  # see `Heap`; 0 without a job
    )


class OperandAdapter(Structure):
    """An entry point, and which of its arguments are operands: one bit for each position."""

    _fields_ = make_int64_fields(
        "types",  # address of the ForeignTypes
        "entry_point",
        "operand_mask",
        "scalar_mask",  # the operands for which a NumPy scalar is an array of one element
        "is_blocking",  # whether the call is done with its operands when it returns
    )
