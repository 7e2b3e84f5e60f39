"""The wrapper of `scheduling.call_scope.collective_call`, without a Python frame."""

from shmem.abi.executor import OBJECT_HEADER
from shmem.native.cpython import (
    append_item,
    call_function,
    decref,
    make_list,
    tuple_item,
    tuple_size,
)
from shmem.native.driver import handle_error
from shmem.native.intrinsics import as_words
from shmem.native.toolchain import export, external, native

_get_closure = external("PyFunction_GetClosure", 1)

# The wrapper's free variables, which CPython sorts by name.
_CALL, _FUNCTION, _ON_ERROR = range(3)
ARGUMENT_COUNT_MASK = (1 << 63) - 1  # without PY_VECTORCALL_ARGUMENTS_OFFSET


@native
def get_free_variable(wrapper: int, index: int) -> int:
    return int(as_words(tuple_item(_get_closure(wrapper), index) + OBJECT_HEADER)[0])


@export
def call_in_scope(wrapper: int, arguments: int, flagged_count: int, keyword_names: int) -> int:
    """A `vectorcallfunc`: call `function`, and `on_error(arguments, error)` if that raises."""
    function = get_free_variable(wrapper, _FUNCTION)
    result = call_function(function, arguments, flagged_count, keyword_names)
    values = 0 if result else make_list(0)
    if values:
        keyword_count = tuple_size(keyword_names) if keyword_names else 0
        for index in range((flagged_count & ARGUMENT_COUNT_MASK) + keyword_count):
            append_item(values, as_words(arguments)[index])
        handle_error(get_free_variable(wrapper, _ON_ERROR), values)
        decref(values)
    return int(result)
