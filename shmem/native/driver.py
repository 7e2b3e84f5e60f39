"""The entry points that run a given program, and atomics for Python."""

from shmem.abi.executor import Status
from shmem.native.backoff import as_backoff, finish_wait, signal_counter
from shmem.native.cpython import (
    acquire_gil,
    call_function,
    call_unary,
    clear_error,
    decref,
    error_occurred,
    fetch_error,
    from_word,
    new_reference,
    read_argument,
    release_gil,
    restore_error,
    take_frame_function,
)
from shmem.native.executor import as_context, execute_program
from shmem.native.intrinsics import (
    alloca_words,
    as_words,
    atomic_add,
    atomic_compare_exchange,
    atomic_exchange,
    get_runtime,
    load_acquire,
)
from shmem.native.toolchain import export, native

_MAX_HANDLER_ATTEMPTS = 8
# Longer than a thread takes to wake. Otherwise a PE that offloaded one call would make its peer
# offload the next, indefinitely.
_INLINE_TIMEOUT_NS = 150_000


@native
def handle_error(callback: int, owner: int) -> None:
    """Call `callback(owner, error)` with the pending exception, and leave it pending.

    This is not left to `handle_status`, since Ctrl-C can arrive before its first line.
    """
    error = fetch_error()
    arguments = alloca_words()
    as_words(arguments)[0] = owner
    as_words(arguments)[1] = error
    for _ in range(_MAX_HANDLER_ATTEMPTS):  # a second signal may interrupt the callback too
        result = call_function(callback, arguments, 2, 0)
        if result:
            decref(result)
            break
        clear_error()
    restore_error(error)


@native
def reset_context(context_address: int) -> None:
    context = as_context(context_address)
    context.position = context.comm = context.has_posted = 0


@export
def run_program(context_address: int, keep_gil: int) -> int:
    """Run a program to its end, calling Python where needed. Return 0 if Python raised.

    With `keep_gil`, the GIL is held until a wait outlasts its spin.
    """
    reset_context(context_address)
    status = Status.RELEASE_GIL.value
    if keep_gil:
        backoff = as_backoff(as_context(context_address).backoff)
        backoff.holds_gil = 1
        status = execute_program(context_address)
        backoff.holds_gil = 0
    return 1 if status == Status.DONE.value else int(finish_run(context_address, status))


@native
def try_run_inline(context_address: int) -> int:
    """Start a program with the GIL held. Unless its status is DONE, `resume` must follow."""
    reset_context(context_address)
    context = as_context(context_address)
    backoff = as_backoff(context.backoff)
    backoff.time_slice_ns = _INLINE_TIMEOUT_NS
    status = execute_program(context_address)
    backoff.time_slice_ns = 0
    context.status = Status.RELEASE_GIL.value if status == Status.WAITING.value else status
    return int(status)


@export
def resume(self: int, arguments: int, n_arguments: int) -> int:
    """resume(context)"""
    context_address = read_argument(arguments, 0)
    succeeded = finish_run(context_address, as_context(context_address).status)
    return new_reference(get_runtime().none) if succeeded else 0


@native
def _resume_in_frame(run_in_frame: int, context_address: int) -> int:
    """Finish a frameless call's run below a frame, by which reports of waits name that call."""
    arguments = alloca_words()
    as_words(arguments)[0] = get_runtime().resume
    as_words(arguments)[1] = address = from_word(context_address)
    result = call_function(run_in_frame, arguments, 2, 0) if address else 0
    decref(address)
    return int(result)


@export
def finish_run(context_address: int, status: int) -> int:
    """Return 0 if Python raised. Its callbacks return None, which is immortal."""
    runtime = get_runtime()
    context = as_context(context_address)
    owner = new_reference(context.owner)  # another thread may drop it from its cache
    run_in_frame = take_frame_function()
    while status != Status.DONE.value:
        if status != Status.RELEASE_GIL.value:
            context.status = status
            if run_in_frame:
                result = _resume_in_frame(run_in_frame, context_address)
            else:
                result = call_unary(runtime.handle_status, owner)
            if result == 0:
                finish_wait(context.backoff)
                handle_error(runtime.handle_error, owner)
                break
            if run_in_frame:
                status = Status.DONE.value
                break
        thread = release_gil()
        status = execute_program(context_address)
        acquire_gil(thread)
    decref(owner)
    return status == Status.DONE.value


@export
def run(self: int, arguments: int, n_arguments: int) -> int:
    """run(context, *inputs): bind the first registers and run the program."""
    context_address = read_argument(arguments, 0)
    registers = as_words(as_context(context_address).registers)
    for index in range(1, n_arguments):
        registers[index - 1] = read_argument(arguments, index)
    if error_occurred() or not run_program(context_address, 0):
        return 0
    return new_reference(get_runtime().none)


@export
def load(self: int, arguments: int, n_arguments: int) -> int:
    return from_word(load_acquire(read_argument(arguments, 0)))


@export
def exchange(self: int, arguments: int, n_arguments: int) -> int:
    return from_word(atomic_exchange(read_argument(arguments, 0), read_argument(arguments, 1)))


@export
def fetch_add(self: int, arguments: int, n_arguments: int) -> int:
    return from_word(atomic_add(read_argument(arguments, 0), read_argument(arguments, 1)))


@export
def compare_exchange(self: int, arguments: int, n_arguments: int) -> int:
    address, expected = read_argument(arguments, 0), read_argument(arguments, 1)
    return from_word(atomic_compare_exchange(address, expected, read_argument(arguments, 2)))


@export
def signal(self: int, arguments: int, n_arguments: int) -> int:
    """signal(address, amount, doorbell): add to a counter and wake its waiters."""
    address, amount = read_argument(arguments, 0), read_argument(arguments, 1)
    signal_counter(address, amount, read_argument(arguments, 2))
    return new_reference(get_runtime().none)
