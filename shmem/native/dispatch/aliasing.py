"""The fast paths' test for arrays that may share memory although their addresses differ."""

from shmem.native.cpython import as_array, clear_error, decref, get_attribute, get_type, is_subtype
from shmem.native.intrinsics import get_runtime
from shmem.native.toolchain import export, native


@export
def _find_mapping(array: int) -> int:
    """Return the `mmap.mmap` that provides `array`'s memory, or 0."""
    runtime, owner = get_runtime(), array
    while owner != 0:
        if is_subtype(get_type(owner), runtime.ndarray):
            owner = as_array(owner).base
        elif get_type(owner) == runtime.memoryview:
            owner = get_attribute(owner, runtime.obj_name)
            decref(owner)  # the memoryview keeps it alive
        else:
            return owner if is_subtype(get_type(owner), runtime.mmap) else 0
    clear_error()  # of a memoryview that was released
    return 0


@native
def _may_be_mapped(array: int) -> bool:
    fields, runtime = as_array(array), get_runtime()
    return bool(fields.base != 0 and not runtime.segment_start <= fields.data < runtime.segment_end)


@native
def may_map_one_file(first: int, second: int) -> bool:
    """Return whether the arrays are in two file mappings. `memory.aliasing` is exact."""
    mapping = _find_mapping(first) if _may_be_mapped(first) and _may_be_mapped(second) else 0
    return bool(mapping != 0 and _find_mapping(second) not in (0, mapping))


@native
def has_overlap(first: int, first_bytes: int, second: int, second_bytes: int) -> bool:
    return (first < second + second_bytes) & (second < first + first_bytes)
