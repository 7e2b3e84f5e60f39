"""A block function that runs a program, so that the thread pool can run programs in parallel."""

from shmem.abi.executor import Status
from shmem.native.executor import as_context, execute_program
from shmem.native.intrinsics import as_words
from shmem.native.thread_pool import as_block_call
from shmem.native.toolchain import export


@export
def run_subprogram(arguments: int) -> int:
    """A BlockCall of each block's execution context. The programs neither wait nor need Python."""
    call = as_block_call(arguments)
    context_address = as_words(call.arguments)[call.block]
    as_context(context_address).position = 0
    status = Status.PAUSED.value
    while status == Status.PAUSED.value:
        status = execute_program(context_address)
    return int(as_context(context_address).detail) if status == Status.CALL_FAILED.value else 0
